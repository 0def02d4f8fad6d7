"""Host memory for embeddings, reused because a first write to a page costs more than receiving it."""

import contextlib
import mmap
import weakref
from collections import deque

import torch

SMALLEST_MAPPED = 1 << 19
MAX_SPARE_BYTES = 128 << 20


class HostMemory:
    """Hands out byte tensors, and takes their pages back once nothing refers to them, vLLM's own cache included."""

    def __init__(self) -> None:
        # No lock: the garbage collector can run `_keep` on any thread, even in the middle of `take`.
        self._spare: deque[mmap.mmap] = deque()

    def take(self, size: int) -> torch.Tensor:
        if size < SMALLEST_MAPPED:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        pages = self._reuse(size) or _map(size)
        view = memoryview(pages)
        weakref.finalize(view, self._keep, pages).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)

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


def _map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
