"""Streams regions to and from host memory: in place where a socket can reach them, else through staging buffers.

On an accelerator the buffers are pinned and the copies run on a side stream. Each lane has two buffers, so that the
device fills or empties one while the network has the other.
"""

import contextlib
import queue
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from epd_connector.failures import Reason, TransferError
from epd_connector.memory.region import Region, memory_of
from epd_connector.settings import CHUNK_SIZE, MAX_LANES

Mover = Callable[[Sequence[memoryview]], None]
"""Reads or fills all of the given memory, in order."""
Mark = torch.Event | None
"""A point in a stream's work. None on the CPU, where work is done when its call returns."""


class Copier:
    def __init__(self, device: torch.device, budget: int, largest_row: int = 1) -> None:
        """Staging never takes more than `budget` bytes, and takes none until it is needed."""
        self._device = device
        self._chunk_size = max(min(CHUNK_SIZE, budget // 2), largest_row)
        if 2 * self._chunk_size > budget:
            raise ValueError(f"buffer_size must be at least {2 * largest_row} bytes, to hold two pages of this model")
        self._lanes: queue.LifoQueue[_Lane | None] = queue.LifoQueue()
        for _ in range(min(MAX_LANES, budget // (2 * self._chunk_size))):
            self._lanes.put(None)
        self._made: list[_Lane] = []

    @property
    def allocated(self) -> int:
        return len(self._made) * 2 * self._chunk_size

    def mark(self) -> Mark:
        """On the engine's thread: the work that is queued so far, which a copy must not overtake."""
        return None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device).record_event()

    def read(self, regions: Sequence[Region], sink: Mover, after: Mark, deadline: float) -> None:
        if (runs := _runs(regions)) is not None:
            sink(runs)
            return
        with self._lane(after, deadline) as lane:
            ready = None
            for index, chunk in enumerate(self._chunks(regions)):
                buffer = lane.buffers[index % 2]
                buffer.gather(chunk, lane)
                if ready:
                    sink([ready.settled()])
                ready = buffer
            if ready:
                sink([ready.settled()])

    def write(self, regions: Sequence[Region], source: Mover, after: Mark, deadline: float) -> None:
        """When this returns or raises, nothing is still on its way into the regions."""
        if (runs := _runs(regions)) is not None:
            source(runs)
            return
        with self._lane(after, deadline) as lane:
            for index, chunk in enumerate(self._chunks(regions)):
                buffer = lane.buffers[index % 2]
                buffer.used = sum(piece.size for piece in chunk)
                source([buffer.settled()])
                buffer.scatter(chunk, lane)

    def _chunks(self, regions: Sequence[Region]) -> Iterator[list[Region]]:
        chunk: list[Region] = []
        room = self._chunk_size
        for region in regions:
            rows = region.rows
            while rows:
                if room < region.row_size:
                    yield chunk
                    chunk, room = [], self._chunk_size
                count = room // region.row_size
                chunk.append(Region(region.tensor, rows[:count]))
                rows, room = rows[count:], room - chunk[-1].size
        if chunk:
            yield chunk

    @contextlib.contextmanager
    def _lane(self, after: Mark, deadline: float) -> Iterator["_Lane"]:
        try:
            lane = self._lanes.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            raise TransferError(Reason.BUFFER_FULL, "no staging buffer came free in time") from None
        try:
            if self._device.type != "cpu":
                # A new thread is on device 0, and leaving the side stream would go back and take memory there.
                torch.accelerator.set_device_index(self._device)
            if lane is None:
                lane = _Lane(self._device, self._chunk_size)
                self._made.append(lane)
            with torch.inference_mode(), lane.active(after):
                yield lane
        finally:
            self._lanes.put(lane)


def _runs(regions: Sequence[Region]) -> list[memoryview] | None:
    runs: list[memoryview] = []
    for region in regions:
        if (more := region.runs()) is None:
            return None
        runs += more
    return runs


class _Lane:
    def __init__(self, device: torch.device, chunk_size: int) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._indices: dict[Sequence[int], torch.Tensor] = {}
        self.buffers = [_Buffer(chunk_size, pinned=self._stream is not None) for _ in range(2)]

    @contextlib.contextmanager
    def active(self, after: Mark) -> Iterator[None]:
        with self._stream or contextlib.nullcontext():
            if self._stream and after:
                self._stream.wait_event(after)
            try:
                yield
            finally:
                if self._stream:
                    self._stream.synchronize()
                self._indices.clear()

    def mark(self) -> Mark:
        return self._stream.record_event() if self._stream else None

    def index(self, rows: Sequence[int]) -> torch.Tensor:
        """Layers mostly share their rows, so each list goes to the device once."""
        key = tuple(rows)
        if key not in self._indices:
            self._indices[key] = torch.tensor(key, dtype=torch.int64, device=self._device)
        return self._indices[key]


class _Buffer:
    def __init__(self, size: int, *, pinned: bool) -> None:
        self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._copying: Mark = None
        self.used = 0

    def settled(self) -> memoryview:
        """The bytes in use, once the device is done with them."""
        if self._copying:
            self._copying.synchronize()
        return memory_of(self._bytes)[: self.used]

    def gather(self, chunk: Sequence[Region], lane: _Lane) -> None:
        for piece, staged in self._places(chunk):
            staged.copy_(piece.tensor.index_select(0, lane.index(piece.rows)), non_blocking=True)
        self.used = sum(piece.size for piece in chunk)
        self._copying = lane.mark()

    def scatter(self, chunk: Sequence[Region], lane: _Lane) -> None:
        for piece, staged in self._places(chunk):
            piece.tensor.index_copy_(0, lane.index(piece.rows), staged.to(piece.tensor.device, non_blocking=True))
        self._copying = lane.mark()

    def _places(self, chunk: Sequence[Region]) -> Iterator[tuple[Region, torch.Tensor]]:
        start = 0
        for piece in chunk:
            yield piece, self._bytes[start : start + piece.size].view(len(piece.rows), *piece.tensor.shape[1:])
            start += piece.size
