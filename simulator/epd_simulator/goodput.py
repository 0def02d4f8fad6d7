"""Goodput is the highest rate at which 90% of requests meet both latency targets.

A trial runs one rate, and gives its *strain*: the 90th percentile of each request's worse ratio to a target. The search
brackets the rate at which the strain is 1, and interpolates.

A cluster starts empty and ends without arrivals, and both flatter it. So a trial counts neither the first fifth of its
time nor the last tenth.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from epd_connector.contracts.router_config import Slo
from epd_simulator.cluster import Cluster
from epd_simulator.router import Outcome
from epd_simulator.workloads import Session

ATTAINMENT = 0.9
PRECISION = 1.04
_FIRST_STEP = 1.08
_HOPELESS = 2.0
"""A trial stops once it is certain that its strain is over this."""
_FURTHEST = 30


class Window(NamedTuple):
    """Requests that arrive in this part of a trial are counted. Its ends are shares of the trial's time."""

    start: float
    end: float
    weight: float = 1.0
    """How many requests each stands for, if the window is a sample of a longer time."""


COUNTED = (Window(0.2, 0.9),)


def strain(
    cluster: Cluster, sessions: Sequence[Session], rate: float, slo: Slo, counted: Sequence[Window] = COUNTED
) -> float:
    """Run one trial. Its strain is at most 1 if enough requests meet the targets."""
    ttft, tpot, length = 1000 * (slo.ttft or math.inf), 1000 * (slo.tpot or math.inf), sessions[-1].start

    def weight_at(time: float) -> float:
        return next((window.weight for window in counted if window.start <= time / length <= window.end), 0.0)

    ratios = list[tuple[float, float]]()
    may_be_hopeless = (1 - ATTAINMENT) * sum(weight_at(each.start) * len(each.requests) for each in sessions)

    def count(outcome: Outcome) -> bool:
        nonlocal may_be_hopeless
        if weight := weight_at(outcome.arrival * rate / 1000):
            ratios.append((ratio := max(outcome.ttft / ttft, outcome.tpot / tpot), weight))
            may_be_hopeless -= weight * (ratio > _HOPELESS)
        return may_be_hopeless < 0

    cluster.run(sessions, rate, count)
    if may_be_hopeless < 0:
        return _HOPELESS
    ratios.sort()
    below = list(itertools.accumulate(weight for _, weight in ratios))
    return min(_HOPELESS, ratios[bisect_left(below, ATTAINMENT * below[-1])][0])


def goodput(trial: Callable[[float], float], guess: float) -> float:
    """Return the rate at which a trial's strain reaches 1, or 0 if no rate meets the targets."""
    met = missed = None
    rate, step = guess, _FIRST_STEP
    while guess / _FURTHEST < rate < guess * _FURTHEST:
        point = math.log(rate), math.log(trial(rate))
        met, missed = (point, missed) if point[1] <= 0 else (met, point)
        if not (met and missed):
            rate, step = rate * step if met else rate / step, min(2.0, step**2)
            continue
        share, width = met[1] / (met[1] - missed[1]), missed[0] - met[0]
        if width <= 1.001 * math.log(PRECISION):
            return math.exp(met[0] + share * width)
        rate = math.exp(met[0] + width * min(0.67, max(0.33, share)))
    if met:
        raise ValueError(f"The workload is too short to fill the cluster, even at {rate:.3g} requests a second")
    return 0.0
