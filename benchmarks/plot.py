"""Draws speeds as bars, one panel for each piece of work."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.table import Row

BLUE, GREY = "#0b6bcb", "#a0a6ad"


def draw(rows: Sequence[Row], file: Path) -> None:
    works = [(work, list(its_rows)) for work, its_rows in itertools.groupby(rows, lambda row: row.work)]
    figure = Figure(figsize=(7, 1.6 * len(works)), layout="constrained")
    for panel, (work, its_rows) in zip(figure.subplots(len(works), sharex=True), works, strict=True):
        speeds = {"bundled": its_rows[0].ours} | {row.peer_name: row.peer for row in its_rows}
        bars = panel.barh(list(speeds), list(speeds.values()), color=[BLUE] + [GREY] * len(its_rows))
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set_title(work, loc="left", fontsize="medium", fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel(rows[0].unit)
    save(figure, file)


def save(figure: Figure, file: Path) -> None:
    """As an SVG that changes only when the figure does."""
    file.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
