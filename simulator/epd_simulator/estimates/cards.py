"""The accelerators: what their data sheets say, and how much of that vLLM's kernels reach."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from epd_simulator.estimates.efficiencies import ADA, BLACKWELL, HOPPER, Efficiency
from epd_simulator.estimates.precision import Math

_MIB = 2**20


@dataclass(frozen=True)
class Card:
    """This is one accelerator."""

    name: str
    accelerator: Literal["nvidia", "amd"]
    memory: int
    """In bytes, as the driver reports it."""
    clock: float
    """The boost clock, in GHz."""
    bandwidth: float
    """Of its memory, in GB/s."""
    link: float
    """To the other ranks, in GB/s in each direction."""
    teraflops: Mapping[Math, float]
    """Without sparsity. A format that is left out is multiplied in 16 bits."""
    step_tokens: int
    max_requests: int
    """These two are the defaults of `--max-num-batched-tokens` and `--max-num-seqs` in `vllm serve`."""
    efficiency: Efficiency
    source: str
    """Where its timings come from."""


def _rates(fp32: float, half: float, *, has_fp8: bool = True, has_fp4: bool = False) -> dict[Math, float]:
    rates: dict[Math, float] = {"fp32": fp32, "16-bit": half, "int8": 2 * half}
    if has_fp8:
        rates["fp8"] = 2 * half
    if has_fp4:
        rates["fp4"] = 4 * half
    return rates


_FITTED = "data sheet, fitted to measured kernels"
_CHECKED = "data sheet, checked against measured kernels"
_UNCHECKED = "data sheet only, not checked"

CARDS: dict[str, Card] = {
    "h100": Card("H100", "nvidia", 81_559 * _MIB, 1.98, 3350, 450, _rates(67, 989), 8192, 1024, HOPPER, _FITTED),
    "h200": Card("H200", "nvidia", 143_771 * _MIB, 1.98, 4800, 450, _rates(67, 989), 8192, 1024, HOPPER, _CHECKED),
    "b200": Card(
        "B200",
        "nvidia",
        183_359 * _MIB,
        1.97,
        7700,
        900,
        _rates(75, 2250, has_fp4=True),
        16_384,
        1024,
        BLACKWELL,
        _FITTED,
    ),
    "a100": Card(
        "A100", "nvidia", 81_920 * _MIB, 1.41, 2039, 300, _rates(19.5, 312, has_fp8=False), 2048, 256, HOPPER, _CHECKED
    ),
    "l40s": Card("L40S", "nvidia", 46_068 * _MIB, 2.52, 864, 32, _rates(91.6, 362), 2048, 256, ADA, _FITTED),
    "l4": Card("L4", "nvidia", 23_034 * _MIB, 2.04, 300, 32, _rates(30.3, 121), 2048, 256, ADA, _UNCHECKED),
    "mi300x": Card(
        "MI300X", "amd", 196_592 * _MIB, 2.1, 5300, 448, _rates(163, 1307), 16_384, 1024, HOPPER, _UNCHECKED
    ),
}
