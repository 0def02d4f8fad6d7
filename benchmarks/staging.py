"""Scattered pages through the staging buffers, beside one plain copy of as many bytes. It needs only torch and rich.

On an accelerator the peer copies to or from pinned memory. Without one, both run on the CPU. The network is left out.
"""

import io
import random
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

import torch

from benchmarks.table import Row
from epd_connector.memory import region
from epd_connector.memory.copier import Copier
from epd_connector.memory.region import Region

LAYERS, BLOCKS, PAGE = 32, 128, 64 << 10
SIZE = LAYERS * BLOCKS * PAGE
ROUNDS = 9


def run() -> list[Row]:
    device = torch.empty(0, device=torch.accelerator.current_accelerator(check_available=True) or "cpu").device
    cache = torch.randint(256, (LAYERS, 2 * BLOCKS, PAGE), dtype=torch.uint8, device=device)
    blocks = random.Random(0).sample(range(2 * BLOCKS), BLOCKS)
    regions, copier = [Region(layer, blocks) for layer in cache], Copier(device, memory_limit=1 << 30)
    whole, host = cache.view(-1)[:SIZE], torch.zeros(SIZE, dtype=torch.uint8, pin_memory=device.type != "cpu")

    def staged(move: Callable[..., None], mover: Callable[[Sequence[memoryview]], object] = len) -> None:
        move(regions, mover, copier.record_event(), time.monotonic() + 60)

    with mock.patch.object(region, "SHORTEST_RUN", 1 << 60):
        wire, expected = io.BytesIO(), cache[:, blocks]
        staged(copier.read, wire.writelines)
        wire.seek(0)
        cache.zero_()
        staged(copier.write, lambda buffers: wire.readinto(*buffers))
        if not torch.equal(cache[:, blocks], expected):
            raise RuntimeError("the staged bytes differ from the pages")
        return [
            _row(f"256 MiB of 64 KiB pages out of {device}", lambda: staged(copier.read), lambda: host.copy_(whole)),
            _row(f"256 MiB of 64 KiB pages into {device}", lambda: staged(copier.write), lambda: whole.copy_(host)),
        ]


def _row(work: str, ours: Callable[[], object], plain: Callable[[], object]) -> Row:
    rounds = [(_seconds(ours), _seconds(plain)) for _ in range(ROUNDS)]
    speeds = [SIZE / statistics.median(times) / 1e9 for times in zip(*rounds, strict=True)]
    return Row(work, "GB/s", speeds[0], "one plain copy", speeds[1])


def _seconds(copy: Callable[[], object]) -> float:
    """Both calls return only when the bytes are there."""
    start = time.perf_counter()
    copy()
    return time.perf_counter() - start
