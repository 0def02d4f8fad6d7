"""Figures, their peers and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Row:
    """Both figures are rates, so a ratio above 1 means that ours is faster."""

    work: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def met(self) -> bool:
        return self.at_least is None or self.ratio >= self.at_least

    def cells(self) -> list[str]:
        target = "none" if self.at_least is None else f"{self.at_least:g}: {_verdict(self.met)}"
        peer = f"{self.peer_name}, {self.peer:.2f} {self.unit}"
        return [self.work, f"{self.ours:.2f} {self.unit}", peer, f"{self.ratio:.2f}", target]


@dataclass(frozen=True)
class Cost:
    """Time or memory, so the target is a ceiling. The peer only gives the scale."""

    work: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    under: float | None = None

    @property
    def met(self) -> bool:
        return self.under is None or self.ours < self.under

    def cells(self) -> list[str]:
        target = "none" if self.under is None else f"under {self.under:g} {self.unit}: {_verdict(self.met)}"
        peer = f"{self.peer_name}, {self.peer:.3g} {self.unit}"
        return [self.work, f"{self.ours:.3g} {self.unit}", peer, "", target]


@dataclass(frozen=True)
class Share:
    """Both figures are costs, so a ratio below 1 means that ours is cheaper."""

    work: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return self.at_most is None or self.ours <= self.at_most * self.peer

    def cells(self) -> list[str]:
        target = "none" if self.at_most is None else f"at most {self.at_most:g}: {_verdict(self.met)}"
        peer = f"{self.peer_name}, {self.peer:.2f} {self.unit}"
        return [self.work, f"{self.ours:.2f} {self.unit}", peer, f"{self.ours / self.peer:.2f}", target]


@dataclass(frozen=True)
class Paired:
    """The ratio is measured in pairs, so it need not be that of the two medians."""

    work: str
    ours: str
    peer: str
    ratio: float
    at_least: float = 0
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return self.at_least <= self.ratio <= (self.at_most or self.ratio)

    def cells(self) -> list[str]:
        most = f"{self.at_least:g} to" if self.at_least else "at most"
        target = f"{most} {self.at_most:g}" if self.at_most else f"{self.at_least:g}"
        return [self.work, self.ours, self.peer, f"{self.ratio:.3f}", f"{target}: {_verdict(self.met)}"]


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def show(title: str, rows: Sequence[Row | Cost | Share | Paired]) -> bool:
    """Print the table, and say whether every target is met."""
    table = Table("Work", "Ours", "Peer", "Ratio", "Target", title=title, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row.cells())
    Console(width=150).print(table)
    return all(row.met for row in rows)
