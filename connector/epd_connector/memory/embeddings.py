"""Moves one item's embeddings between the model's device and host memory."""

from collections.abc import Sequence

import numpy
import torch

from epd_connector.memory.copier import Copier
from epd_connector.memory.lane import Mover
from epd_connector.memory.region import Region, as_bytes, memory_of
from epd_connector.memory.streams import Mark


def download(source: torch.Tensor, target: memoryview, copier: Copier, after: Mark, deadline: float) -> None:
    copier.read([_whole(source)], _cursor(target, filling=True), after, deadline)


def upload(source: torch.Tensor, device: torch.device, copier: Copier, deadline: float) -> torch.Tensor:
    """On the engine's thread: the same values on `device`, ready for its current stream."""
    if device.type == "cpu":
        return source
    target = torch.empty_like(source, device=device)
    # The allocator may have handed out memory that queued work still reads, so the copy waits for that work.
    copier.write_in_turn([_whole(target)], _cursor(memory_of(source), filling=False), deadline)
    return target


def _whole(tensor: torch.Tensor) -> Region:
    return Region(as_bytes(tensor), range(len(tensor)))


def _cursor(memory: memoryview, *, filling: bool) -> Mover:
    """NumPy copies without the GIL, which a memoryview would keep from the engine loop, and without torch's threads."""
    rest = numpy.asarray(memory)

    def move(buffers: Sequence[memoryview]) -> None:
        nonlocal rest
        for buffer in map(numpy.asarray, buffers):
            mine, rest = rest[: len(buffer)], rest[len(buffer) :]
            if filling:
                mine[:] = buffer
            else:
                buffer[:] = mine

    return move
