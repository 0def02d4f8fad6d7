"""Streams regions to and from host memory: in place where a socket can reach them, else through staging lanes."""

import contextlib
import queue
import time
from collections.abc import Iterator, Sequence

import torch

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.ranks import CHUNK_SIZE, MAX_STAGING_BUFFERS
from epd_connector.memory import streams
from epd_connector.memory.lane import Chunk, Lane, Mover
from epd_connector.memory.region import Region
from epd_connector.memory.streams import Mark


class Copier:
    def __init__(self, device: torch.device, budget: int, largest_row: int = 1) -> None:
        """Staging never takes more than `budget` bytes, and takes none until it is needed."""
        self._device = device
        self._chunk_size = max(min(CHUNK_SIZE, budget // 2), largest_row)
        if 2 * self._chunk_size > budget:
            raise ValueError(f"buffer_size must be at least {2 * largest_row} bytes, to hold two pages of this model")
        self._lanes: queue.LifoQueue[Lane | None] = queue.LifoQueue()
        for _ in range(min(MAX_STAGING_BUFFERS, budget // (2 * self._chunk_size))):
            self._lanes.put(None)
        self._made: list[Lane] = []

    @property
    def allocated(self) -> int:
        return len(self._made) * 2 * self._chunk_size

    def mark(self) -> Mark:
        """On the engine's thread: the work that is queued so far, which a copy must not overtake."""
        return streams.mark(streams.current_stream(self._device))

    def read(self, regions: Sequence[Region], sink: Mover, after: Mark, deadline: float) -> None:
        if (runs := _runs(regions)) is not None:
            sink(runs)
            return
        with self._finished_lane(deadline) as lane:
            lane.read(self._chunks(regions), sink, after)

    def write(self, regions: Sequence[Region], source: Mover, after: Mark, deadline: float) -> None:
        """When this returns or raises, nothing is still on its way into the regions."""
        if (runs := _runs(regions)) is not None:
            source(runs)
            return
        with self._finished_lane(deadline) as lane:
            lane.write(self._chunks(regions), source, after)

    def write_in_turn(self, regions: Sequence[Region], source: Mover, deadline: float) -> None:
        """On the engine's thread: after the work that is queued and before the work to come, without waiting for it."""
        with self._lane(deadline) as lane:
            lane.write(self._chunks(regions), source, self.mark())
            if (compute := streams.current_stream(self._device)) is not None and (written := lane.mark()) is not None:
                compute.wait_event(written)

    def _chunks(self, regions: Sequence[Region]) -> Iterator[Chunk]:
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
    def _lane(self, deadline: float) -> Iterator[Lane]:
        try:
            lane = self._lanes.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            raise TransferError(Reason.BUFFER_FULL, "no staging buffer came free in time") from None
        try:
            streams.use_on_this_thread(self._device)
            if lane is None:
                lane = Lane(self._device, self._chunk_size)
                self._made.append(lane)
            yield lane
        finally:
            self._lanes.put(lane)

    @contextlib.contextmanager
    def _finished_lane(self, deadline: float) -> Iterator[Lane]:
        with self._lane(deadline) as lane:
            try:
                yield lane
            finally:
                lane.finish()


def _runs(regions: Sequence[Region]) -> list[memoryview] | None:
    runs: list[memoryview] = []
    for region in regions:
        if (more := region.runs()) is None:
            return None
        runs += more
    return runs
