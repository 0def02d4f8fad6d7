"""This module reuses host memory for embeddings, because a first write to a page costs more than receiving it."""

import contextlib
import mmap
import weakref
from collections import deque

import numpy

from epd_connector.contracts.ranks import MAX_SPARE_BYTES

SMALLEST_MAPPED = 1 << 19


class HostMemory:
    """This allocator takes its pages back once nothing refers to them, vLLM's own cache included."""

    def __init__(self) -> None:
        # No lock: the garbage collector can run `_keep` on any thread, even in the middle of `take`.
        self._spare: deque[mmap.mmap] = deque()

    def take(self, size: int) -> memoryview:
        if size < SMALLEST_MAPPED:
            return numpy.empty(size, numpy.uint8).data
        pages = self._reuse(size) or _map(size)
        owner = numpy.frombuffer(pages, numpy.uint8)  # every slice of its memory keeps it alive
        weakref.finalize(owner, self._keep, pages).atexit = False
        return owner.data

    def _reuse(self, size: int) -> mmap.mmap | None:
        try:
            pages = min(self._spare.copy(), key=lambda spare: abs(len(spare) - size))
            self._spare.remove(pages)
            pages.resize(size)
        except (ValueError, IndexError, RuntimeError, BufferError):  # there is none, or another thread was faster
            return None
        return pages

    def _keep(self, pages: mmap.mmap) -> None:
        self._spare.append(pages)
        with contextlib.suppress(IndexError):
            while sum(map(len, self._spare.copy())) > MAX_SPARE_BYTES:
                self._spare.popleft()


HOST_MEMORY = HostMemory()
"""One for the process, so that the bound on spare pages holds for a rank."""


def _map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
