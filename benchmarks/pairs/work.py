"""What is moved, and the bytes that each round must deliver."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy

HOST = "127.0.0.1"
KIB, MIB = 1 << 10, 1 << 20
PAGE = 4096
TUNED_UCX = {"UCX_TCP_TX_SEG_SIZE": "128k", "UCX_TCP_RX_SEG_SIZE": "128k"}
"""UCX's own segments hold 8 KiB, with which NIXL moves a third as much over TCP."""


@dataclass(frozen=True)
class Work:
    piece: int
    """Bytes in an embedding or a page."""
    count: int = 1
    layers: int = 0
    """Of a KV cache. Zero for embeddings."""

    @property
    def size(self) -> int:
        return self.piece * self.count


class Arena:
    """Memory that a side reuses. A KV cache has twice the blocks that a prompt needs, and each side picks its own."""

    def __init__(self, work: Work, side: Literal["producer", "consumer"]) -> None:
        needed = work.count // (work.layers or 1)
        spread = 2 if work.layers else 1
        self.blocks = random.Random(side).sample(range(spread * needed), needed) if work.layers else [*range(needed)]
        # Half a page in. Where a copy's two ends lie almost alike in their pages, AMD's CPUs run it three times
        # slower, and NumPy's own alignment would do that to every peer.
        words = numpy.ones((spread * work.size + PAGE) // 8, numpy.int64)
        first = (PAGE // 2 - words.ctypes.data) % PAGE // 8
        self.words = words[first : first + spread * work.size // 8].reshape(work.layers or 1, spread * needed, -1)

    def pieces(self) -> Iterator[numpy.ndarray]:
        return (layer[block] for layer in self.words for block in self.blocks)

    def addresses(self) -> list[int]:
        return [piece.ctypes.data for piece in self.pieces()]

    def fill(self, round_number: int) -> None:
        for index, piece in enumerate(self.pieces()):
            fill(piece, round_number, index)

    def check(self, round_number: int) -> None:
        for index, piece in enumerate(self.pieces()):
            check(piece, round_number, index)


def fill(piece: numpy.ndarray, round_number: int, index: int) -> None:
    numpy.add(_ramp(len(piece)), round_number << 48 | index << 32, out=piece)


def check(piece: numpy.ndarray, round_number: int, index: int) -> None:
    if not numpy.array_equal(piece, _ramp(len(piece)) + (round_number << 48 | index << 32)):
        raise RuntimeError(f"piece {index} differs from what was sent")


@functools.cache
def _ramp(length: int) -> numpy.ndarray:
    return numpy.arange(length, dtype=numpy.int64)
