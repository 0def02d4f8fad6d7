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


def show(title: str, rows: Sequence[Row]) -> bool:
    """Print the table, and say whether every target is met."""
    table = Table("Work", "Ours", "Peer", "Ratio", "Target", title=title, box=box.MARKDOWN)
    for row in rows:
        target = "none" if row.at_least is None else f"{row.at_least:g}: {'met' if row.met else 'MISSED'}"
        peer = f"{row.peer_name}, {row.peer:.2f} {row.unit}"
        table.add_row(row.work, f"{row.ours:.2f} {row.unit}", peer, f"{row.ratio:.2f}", target)
    Console(width=120).print(table)
    return all(row.met for row in rows)
