"""This module hands memory to a socket by reference (Linux's vmsplice and splice), which saves the sender's copy."""

import contextlib
import ctypes
import fcntl
import os
import signal
import time
from collections.abc import Iterator

CAPACITY = 1 << 20
"""The largest pipe that needs no privilege."""
_SLOW = 1e-3

_vmsplice = getattr(ctypes.CDLL(None), "vmsplice", None) if hasattr(os, "splice") else None


class Pipe:
    """The pipe carries references to the sender's pages from `vmsplice` to `splice`."""

    def __init__(self, ends: tuple[int, int]) -> None:
        self._outlet, self._inlet = ends
        self._slow_calls = 0

    def take(self, memory: memoryview) -> int:
        """Put the first bytes into the pipe, and return how many. Zero means that the rest is better copied.

        This call does not wait for the network, so when it is slow the engine loop has the GIL. Two calls for each
        mebibyte then cost more than the copy, which is one call for all.
        """
        if not _vmsplice or self._slow_calls > 1:
            return 0
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory))
        start = time.perf_counter()
        taken = _vmsplice(self._inlet, vector, ctypes.c_size_t(1), 0)
        self._slow_calls += time.perf_counter() - start > _SLOW
        return max(0, int(taken))  # some container runtimes forbid the call

    def splice_into(self, socket: int, size: int) -> int:
        return os.splice(self._outlet, socket, size)


@contextlib.contextmanager
def open_pipe() -> Iterator[Pipe]:
    # Unlike sendmsg, splice has no flag against this signal, and a library may have undone Python's ignoring it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    ends = os.pipe()
    try:
        with contextlib.suppress(OSError):
            fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, CAPACITY)
        yield Pipe(ends)
    finally:
        for end in ends:
            os.close(end)
