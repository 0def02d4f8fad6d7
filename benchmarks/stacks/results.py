"""What was measured, and its table."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.stacks.servers import EXAMPLE, OURS, PLAIN

STACKS = (PLAIN, EXAMPLE, OURS)
Samples = dict[str, dict[str, list[float]]]
"""By workload, then by stack. The stacks' samples of the same index are of the same requests."""


def _samples() -> Samples:
    return defaultdict(lambda: defaultdict(list))


@dataclass
class Results:
    first_token_ms: Samples = field(default_factory=_samples)
    requests_a_second: Samples = field(default_factory=_samples)

    def show(self, model: str) -> None:
        _show(f"{model}: time to first token in ms, one request at a time", self.first_token_ms, ".0f")
        _show(f"{model}: requests a second under load", self.requests_a_second, ".2f")


def ratio(of: dict[str, list[float]]) -> float:
    """The median over pairs of the same requests, which a drift in the machine's speed moves least."""
    return statistics.median(_ratios(of))


def _ratios(of: dict[str, list[float]]) -> list[float]:
    return [ours / theirs for ours, theirs in zip(of[OURS], of[EXAMPLE], strict=True)]


def _spread(samples: Sequence[float], form: str) -> str:
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def _show(title: str, samples: Samples, form: str) -> None:
    caption = "Medians, and the range of the middle half. The plain server is one engine, and the others three or more."
    table = Table("Workload", *STACKS, f"{OURS} / {EXAMPLE}", title=title, caption=caption, box=box.MARKDOWN)
    for workload, of in samples.items():
        table.add_row(workload, *(_spread(of[stack], form) for stack in STACKS), _spread(_ratios(of), ".2f"))
    Console(width=150).print(table)
