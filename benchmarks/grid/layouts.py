"""This finds the best layouts of a fleet."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean

from benchmarks.grid.cells import FEWEST_REQUESTS, Fleet, measure, sessions_of, slo_of, trial
from epd_simulator.cluster import Layout


def capacity(fleet: Fleet, load: str, layout: Layout) -> float:
    """Estimate the requests a second at which a pool or its links are full, if every request is split.

    It is only a starting point for searches. Nothing queues in it, and no cache evicts.
    """
    model, bandwidth = fleet.hardware.model, fleet.hardware.gigabits * 1e6 / 8
    linear, square = (model.step.at(8192) - model.step.at(2048)) / (8192 - 2048), model.attention
    weights, reading = model.step.at(1), model.context
    step = min(1000 * (slo_of(fleet, load).tpot or math.inf), weights + reading * model.kv_tokens)
    seen, times = set[int](), list[tuple[float, float, float, float, float]]()
    for request in (each for session in sessions_of(load, FEWEST_REQUESTS) for each in session.requests):
        prompt = request.prompt
        cached = max((end for key, end in zip(prompt.hashes, prompt.ends, strict=True) if key in seen), default=0)
        seen.update(prompt.hashes)
        items, new = [item.tokens for item in prompt.items if item.end > cached], prompt.tokens - cached
        decode = request.output * (prompt.tokens + request.output / 2) * reading * step / (step - weights)
        prefill = linear * new + square * (prompt.tokens**2 - cached**2)
        sent = 2 * sum(items) * model.embedding_bytes / bandwidth, new * model.kv_bytes / bandwidth / model.gpus
        times.append(
            (sum(model.encode_time(each, on_encoder=bool(layout.encoder)) for each in items), prefill, decode, *sent)
        )
    encode, prefill, decode, embeddings, kv = map(fmean, zip(*times, strict=True))
    if not layout.prefill:
        return 1000 * layout.decode / (prefill + decode + (0 if layout.encoder else encode))
    pools = (
        (max(encode, embeddings), layout.encoder),
        (max(prefill, kv), layout.prefill),
        (max(decode, kv), layout.decode),
    )
    return 1000 / max(time / engines for time, engines in pools if engines)


def likely_layouts(fleet: Fleet, loads: Sequence[str], count: int) -> list[Layout]:
    """Return the E/P/D layouts with the best geometric mean of `capacity` over these loads."""
    layouts = [layout for layout in fleet.layouts() if all(layout)]
    return sorted(layouts, key=lambda one: -geometric_mean(capacity(fleet, load, one) for load in loads))[:count]


def best_for_cell(fleet: Fleet, load: str, layout: Layout, rate: float) -> tuple[Layout, float]:
    """Return the layout with the best goodput under auto, given one and its goodput. One trial rules out each other."""
    for other in sorted(fleet.layouts(), key=lambda one: math.dist(one, layout)):
        if other != layout and trial(fleet, load, other, "auto", 1.02 * rate) <= 1:
            found = measure(fleet, load, other, "auto", 1.05 * rate)
            layout, rate = max((layout, rate), (other, found), key=lambda each: each[1])
    return layout, rate
