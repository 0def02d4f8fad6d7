"""This compares the estimates with what the fit did not see.

A row is one model on one card, where either or both were held out of the fit. It covers every tensor size at which the
weights fit. The target is for its mean error, and its worst step is shown beside that.
"""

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
    shapes, points = read_points()
    errors = held_out_errors(shapes, points)
    rows: list[Cost | Paired] = []
    for subject in (*cases.HELD_OUT_MODELS, *cases.FITTED_MODELS):
        for card in (*cases.HELD_OUT_CARDS, *cases.FITTED_CARDS):
            if pair := [error for step, error in errors.items() if (step.model, step.card) == (subject.name, card)]:
                model = _marked(subject.name.partition("/")[2], subject in cases.HELD_OUT_MODELS)
                rows.append(
                    _row(
                        f"{model}, {subject.family}, on {_marked(CARDS[card].name, card in cases.HELD_OUT_CARDS)}", pair
                    )
                )
    for kind in ("prefill", "decode", "encode"):
        rows.append(_row(f"Every {kind} step above", [error for step, error in errors.items() if step.kind == kind]))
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


def _marked(name: str, is_held_out: bool) -> str:
    return name if is_held_out else f"{name} (fitted)"


def _row(work: str, errors: list[float]) -> Cost:
    return Cost(f"Mean error: {work}", "%", fmean(errors), f"worst of {len(errors)}", max(errors), TOLERANCE)
