"""This module presents some rows of a strided tensor, such as a request's pages in one layer, as a stream of bytes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

SHORTEST_RUN = 2048
"""Below this many bytes in a row, gathering into a buffer beats listing each run for the kernel."""


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory, with the last axis counted in bytes."""
    return tensor.view(torch.uint8)


def memory_of(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor).view(-1).numpy().data


@dataclass(frozen=True)
class Region:
    """A region is `tensor[rows]`, whose bytes are streamed in the order of its axes."""

    tensor: torch.Tensor
    """Of bytes, wherever sizes or runs are asked for."""
    rows: Sequence[int]

    @property
    def row_size(self) -> int:
        return math.prod(self.tensor.shape[1:])

    @property
    def size(self) -> int:
        return len(self.rows) * self.row_size

    def block(self) -> torch.Tensor | None:
        """Return the region as a view, if its rows are given as one unbroken range."""
        rows = self.rows
        return self.tensor[rows.start : rows.stop] if isinstance(rows, range) and rows.step == 1 else None

    def runs(self) -> list[memoryview] | None:
        """Return the region's own memory, or None where a socket cannot use it directly."""
        if self.tensor.device.type != "cpu":
            return None
        if (block := self.block()) is not None and block.is_contiguous() and self.size >= SHORTEST_RUN:
            return [memory_of(block)]
        length, offsets = self._runs_in_a_row()
        if length < SHORTEST_RUN:
            return None
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.tensor.untyped_storage())
        memory, first, stride = memory_of(storage), int(self.tensor.storage_offset()), self.tensor.stride(0)
        starts = [first + row * stride + offset for row in self.rows for offset in offsets]
        return [memory[start : start + length] for start in starts]

    def _runs_in_a_row(self) -> tuple[int, list[int]]:
        axes = [axis for axis in zip(self.tensor.shape[1:], self.tensor.stride()[1:], strict=True) if axis[0] > 1]
        length = 1
        while axes and axes[-1][1] == length:
            length *= axes.pop()[0]
        if length < SHORTEST_RUN:
            return length, []
        steps = [range(0, count * stride, stride) for count, stride in axes]
        return length, [sum(offsets) for offsets in itertools.product(*steps)]
