"""A side stream and two pinned buffers, so that the device fills or empties one while the network has the other."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from epd_connector.memory import streams
from epd_connector.memory.region import Region, memory_of
from epd_connector.memory.streams import Mark

Mover = Callable[[Sequence[memoryview]], None]
"""Reads or fills all of the given memory, in order."""
Chunk = Sequence[Region]
"""No more than fits one buffer."""

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Buffer:
    def __init__(self, size: int, *, pinned: bool) -> None:
        self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._memory = memory_of(self._bytes)
        self.copied: Mark = None

    def settled(self, chunk: Chunk) -> memoryview:
        """The chunk's bytes, once the device is done with them."""
        if self.copied is not None:
            self.copied.synchronize()
        return self._memory[: sum(piece.size for piece in chunk)]

    def places(self, chunk: Chunk) -> Iterator[tuple[Region, torch.Tensor]]:
        """Each piece and its place here. Kernels that index move one element at a time, so the wider the better."""
        start = 0
        for piece in chunk:
            tensor = piece.tensor
            word = _WORDS[math.gcd(8, start, tensor.shape[-1], int(tensor.storage_offset()), *tensor.stride()[:-1])]
            place = self._bytes[start : start + piece.size].view(word).view(len(piece.rows), *tensor.shape[1:-1], -1)
            yield Region(tensor.view(word), piece.rows), place
            start += piece.size


class Lane:
    def __init__(self, device: torch.device, chunk_size: int) -> None:
        self._device = device
        self._stream = streams.side_stream(device)
        self._buffers = [_Buffer(chunk_size, pinned=device.type != "cpu") for _ in range(2)]
        self._indices: dict[Sequence[int], torch.Tensor] = {}

    def read(self, chunks: Iterable[Chunk], sink: Mover, after: Mark) -> None:
        with self._behind(after):
            ready: tuple[_Buffer, Chunk] | None = None
            for chunk in chunks:
                buffer = self._next_buffer()
                for piece, staged in buffer.places(chunk):
                    staged.copy_(self._gather(piece), non_blocking=True)
                buffer.copied = self.mark()
                if ready:
                    sink([ready[0].settled(ready[1])])
                ready = buffer, chunk
            if ready:
                sink([ready[0].settled(ready[1])])

    def write(self, chunks: Iterable[Chunk], source: Mover, after: Mark) -> None:
        """The last copies may still be queued when this ends."""
        with self._behind(after):
            for chunk in chunks:
                buffer = self._next_buffer()
                source([buffer.settled(chunk)])
                for piece, staged in buffer.places(chunk):
                    self._scatter(piece, staged)
                buffer.copied = self.mark()

    def mark(self) -> Mark:
        return streams.mark(self._stream)

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    @contextlib.contextmanager
    def _behind(self, after: Mark) -> Iterator[None]:
        with torch.inference_mode(), contextlib.nullcontext() if self._stream is None else self._stream:
            if self._stream is not None and after is not None:
                self._stream.wait_event(after)
            try:
                yield
            finally:
                self._indices.clear()

    def _next_buffer(self) -> _Buffer:
        self._buffers.reverse()
        return self._buffers[0]

    def _gather(self, piece: Region) -> torch.Tensor:
        block = piece.block()
        return piece.tensor.index_select(0, self._index(piece.rows)) if block is None else block

    def _scatter(self, piece: Region, staged: torch.Tensor) -> None:
        if (block := piece.block()) is None:
            piece.tensor.index_copy_(0, self._index(piece.rows), staged.to(self._device, non_blocking=True))
        else:
            block.copy_(staged, non_blocking=True)

    def _index(self, rows: Sequence[int]) -> torch.Tensor:
        """Layers mostly share their rows, so each list goes to the device once."""
        key = tuple(rows)
        if key not in self._indices:
            self._indices[key] = torch.tensor(key, dtype=torch.int64, device=self._device)
        return self._indices[key]
