"""This module draws a plan's latencies against the load."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure

from epd_operator.cli.output import BAD_CALL, fail, file_name
from epd_operator.cli.plan.report import Report, in_words
from epd_simulator.planning.search import Entry
from epd_simulator.planning.trial import Result


def draw(report: Report, entries: Sequence[Entry], curves: Sequence[list[tuple[float, Result]]], file: str) -> None:
    figure, slo = Figure(figsize=(9, 4.5), layout="constrained"), report.problem.policy.slo
    for panel, name, target in zip(figure.subplots(1, 2), ("ttft", "tpot"), (slo.ttft, slo.tpot), strict=True):
        for entry, curve in zip(entries, curves, strict=True):
            times = [1000 * getattr(result, name) for _, result in curve]
            panel.plot([rate for rate, _ in curve], times, marker="o", label=in_words(entry.candidate))
        if target:
            panel.axhline(1000 * target, color="black", linestyle="--", label="the target")
        if (rate := report.problem.load.rate) < 2 * entries[0].measured.goodput:
            panel.axvline(rate, color="grey", linestyle=":", label="your load")
        panel.set(xlabel="requests a second", ylabel=f"{name.upper()} p90, ms", xlim=(0, None), ylim=(0, None))
    title = f"{report.accelerators}. Your load is {report.load}. {report.source}"
    figure.suptitle(textwrap.fill(title, 130), fontsize="small", parse_math=False)
    lines = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=2, frameon=False)
    try:
        figure.savefig(file)
    except OSError as error:
        fail(BAD_CALL, f"cannot write {file_name(file)}: {error.strerror}")
