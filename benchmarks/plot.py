"""This draws the benchmarks' figures as bars."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.table import Row

BLUE, GREY = "#0b6bcb", "#a0a6ad"
_POLICIES = {
    "always": ("always", GREY),
    "thresholds": ("thresholds", "#6b7178"),
    "auto": ("auto", BLUE),
    "no encoders": ("auto, with encoders turned into prefill engines", "#7db7f0"),
}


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


def draw_goodput(cells: Sequence[tuple[str, str, Mapping[str, float]]], file: Path) -> None:
    """Draw a panel for each fleet, with each load's goodputs over that of plain engines."""
    fleets = [(fleet, list(its)) for fleet, its in itertools.groupby(cells, lambda cell: cell[0])]
    figure = Figure(figsize=(9, 2.2 * len(fleets) + 0.6), layout="constrained")
    width = 0.8 / len(_POLICIES)
    for panel, (fleet, its) in zip(figure.subplots(len(fleets), squeeze=False)[:, 0], fleets, strict=True):
        for place, (policy, (label, colour)) in enumerate(_POLICIES.items()):
            heights = [of[policy] / of["plain"] for _, _, of in its]
            panel.bar([index + place * width for index in range(len(its))], heights, width, color=colour, label=label)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks([index + 0.4 - width / 2 for index in range(len(its))], [load for _, load, _ in its])
        panel.set_title(f"{fleet} (simulated)", loc="left", fontsize="medium", fontweight="bold")
        panel.set_ylabel("goodput / plain")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=len(_POLICIES), frameon=False)
    save(figure, file)


def save(figure: Figure, file: Path) -> None:
    """As an SVG that changes only when the figure does."""
    file.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
