"""This compares the estimates with what the fit did not see.

A row is one model on one card, where either or both were held out of the fit. It covers every tensor size at which the
weights fit. The target is for its mean error, and its worst step is shown beside that.
"""

from itertools import product
from statistics import fmean

from benchmarks.step_times import cases
from benchmarks.step_times.points import Point, by_engine, read_points
from benchmarks.table import Cost, Paired
from epd_simulator.estimates.cards import CARDS
from epd_simulator.estimates.roofline import estimate
from epd_simulator.estimates.shape import Shape, read_shape
from rig.model_configs import QWEN3_VL_32B

TOLERANCE = 15
"""In percent."""

# These are from llm-d's blog of 2026-11-16, for Qwen3-VL-32B on 2 H200.
TOKEN_TIME, PEAK_PREFILL, PUBLISHED_TOLERANCE = 10.99, 15_751, 0.2
LIGHT_CONTEXT = 2048
"""An assumption: light load is one request of this length."""


def run() -> list[Cost | Paired]:
    errors = held_out_errors(*read_points())
    rows: list[Cost | Paired] = []
    subjects, cards = (*cases.HELD_OUT_MODELS, *cases.FITTED_MODELS), (*cases.HELD_OUT_CARDS, *cases.FITTED_CARDS)
    for subject, card in product(subjects, cards):
        if pair := [error for step, error in errors.items() if (step.model, step.card) == (subject.name, card)]:
            rows.append(_pair(subject, card, pair))
    measured = {step: error for step, error in errors.items() if step.model not in cases.UNMEASURED}
    for kind in ("prefill", "decode", "encode"):
        of_kind = [error for step, error in measured.items() if step.kind == kind]
        rows.append(_row(f"every measured {kind} step", of_kind, TOLERANCE))
    return rows + published()


def held_out_errors(shapes: dict[str, Shape], points: list[Point]) -> dict[Point, float]:
    """Return the error, in percent, of each step that the fit did not see."""
    names, errors = {subject.name for subject in cases.HELD_OUT_MODELS}, {}
    for (name, card, tensor), steps in by_engine(points).items():
        model = estimate(shapes[name], CARDS[card], tensor)
        if (name in names or card in cases.HELD_OUT_CARDS) and model.kv_tokens > 0:
            errors |= {step: 100 * abs(step.ratio(model) - 1) for step in steps}
    return errors


def published() -> list[Paired]:
    card = CARDS["h200"]
    model, full = estimate(read_shape(QWEN3_VL_32B), card, 2), card.step_tokens
    figures = (
        ("time for a token", "{:.2f} ms", model.step_time(1, 0, LIGHT_CONTEXT, 1), TOKEN_TIME),
        ("peak prefill", "{:,.0f} tokens/s", 1000 * full / model.step_time(full, full**2, 0), PEAK_PREFILL),
    )
    bounds = 1 - PUBLISHED_TOLERANCE, 1 + PUBLISHED_TOLERANCE
    return [
        Paired(
            f"Qwen3-VL-32B on 2 H200, {work}",
            unit.format(ours),
            f"published, {unit.format(theirs)}",
            ours / theirs,
            *bounds,
        )
        for work, unit, ours, theirs in figures
    ]


def _pair(subject: cases.Subject, card: str, errors: list[float]) -> Cost:
    model = subject.name.partition("/")[2] + (" (fitted)" if subject in cases.FITTED_MODELS else "")
    work = f"{model}, {subject.family}, on {CARDS[card].name}" + (" (fitted)" if card in cases.FITTED_CARDS else "")
    if subject.name in cases.UNMEASURED:
        return _row(f"{work}, no Mamba table", errors, None)
    return _row(work, errors, TOLERANCE)


def _row(work: str, errors: list[float], target: float | None) -> Cost:
    return Cost(f"Mean error: {work}", "%", fmean(errors), f"worst of {len(errors)}", max(errors), target)
