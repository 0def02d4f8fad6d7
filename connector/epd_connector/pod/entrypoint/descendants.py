"""This module adopts, waits for and ends the processes that the command leaves behind. SIGCHLD must be blocked."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from pathlib import Path

from epd_connector.pod.entrypoint import say

_PR_SET_CHILD_SUBREAPER = 36

# Seconds after a crash. Workers may notice it themselves, and SIGTERM is what makes the others start their clean-up.
_TERMINATE_WORKERS_AFTER = 1.0
_KILL_WORKERS_AFTER = 5.0
# A process that is stuck in a driver outlasts even SIGKILL.
_KILLING_TIMEOUT = 1.0


def adopt_orphans() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        say(f"cannot adopt orphans, except as PID 1: {os.strerror(ctypes.get_errno())}")


def stop_workers(crashed: float, wait: float) -> None:
    """Free the devices for the restart. Any end that nobody asked for is a crash: vLLM may exit with 0 after one."""
    for number, delay in (
        (signal.SIGTERM, min(_TERMINATE_WORKERS_AFTER, wait / 4)),
        (signal.SIGKILL, min(_KILL_WORKERS_AFTER, wait / 2)),
    ):
        if all_end_by(crashed + delay):
            return
        # The clean-up has a session of its own.
        _send(number, [pid for pid, session in _descendants().items() if session == os.getsid(0)])


def kill_all() -> None:
    deadline = time.monotonic() + _KILLING_TIMEOUT
    while time.monotonic() < deadline:  # again and again, because one may fork between the listing and the signal
        _send(signal.SIGKILL, list(_descendants()))
        if all_end_by(time.monotonic() + _KILLING_TIMEOUT / 10):
            return


def all_end_by(deadline: float) -> bool:
    """Say whether every descendant ends by the deadline. Each has an ancestor among our children."""
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        if (left := deadline - time.monotonic()) <= 0:
            return False
        signal.sigtimedwait({signal.SIGCHLD}, left)


def _descendants() -> dict[int, int]:
    """Return each descendant's session, by its pid."""
    if Path("/proc/self").resolve().name != str(os.getpid()):
        return {}  # this /proc is another namespace's, and so are its numbers
    children: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for process in Path("/proc").iterdir():
        if process.name.isdigit():
            with contextlib.suppress(OSError, ValueError):  # it has ended
                _, parent, _, session, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
                children[int(parent)][int(process.name)] = int(session)
    found: dict[int, int] = {}
    parents = [os.getpid()]
    while parents:
        own = children.pop(parents.pop(), {})
        found |= own
        parents += own
    return found


def _send(number: signal.Signals, pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
