"""A simulated day of one autoscaled pool, under the operator's own decision.

Requests arrive by chance. Those on a pod share its speed, and the rest queue, so the work in flight grows when pods
are lacking and falls when they come.
"""

import math
from dataclasses import dataclass

import numpy as np

from epd_operator.api.engines import Autoscaling
from epd_operator.controller.autoscaling.planner import History, decide

HOUR = 3600
DAY = 24 * HOUR
START_UP = 120
POLICY = Autoscaling.model_validate({"minReplicas": 0, "maxReplicas": 16, "targetInFlight": 32})
BATCH = 64
"""The most requests that a pod runs at once."""
BURSTS = [(7.5, 20, 2.5), (10, 30, 2), (12.5, 1, 3), (15, 15, 2), (20, 25, 3)]
"""The hour, the minutes, and how many times the usual arrivals."""


@dataclass(frozen=True)
class Moment:
    time: float
    arrivals: float
    """Expected, each second."""
    work: int
    replicas: int
    ready: int

    @property
    def queued(self) -> int:
        return max(0, self.work - BATCH * self.ready)


def arrivals(time: float) -> float:
    """None at night, and most in the afternoon."""
    hour = time / HOUR
    usual = 0.3 + 8 * math.sin(math.pi * (hour - 5) / 18) ** 2 if 5 <= hour < 23 else 0
    return usual * math.prod(times for start, minutes, times in BURSTS if 0 <= hour - start < minutes / 60)


def seconds_to_respond(batch: float) -> float:
    return 8 + batch / 8


def simulate(seed: int) -> list[Moment]:
    chance, history = np.random.default_rng(seed), History()
    ready_at: list[float] = []
    time, work, moments = 0.0, 0, []
    while time < DAY:
        time += (step := chance.uniform(1, 2))
        ready = sum(at <= time for at in ready_at)
        if running := min(work, BATCH * ready):
            work -= chance.binomial(running, step / seconds_to_respond(running / ready))
        work += chance.poisson((rate := arrivals(time)) * step)
        is_complete = chance.random() > 1e-4
        figures = {"replicas": len(ready_at), "ready": ready, "work": work if is_complete else work / 2}
        replicas, history = decide(POLICY, history, time, **figures, is_complete=is_complete)
        ready_at = ready_at[:replicas] + [time + START_UP] * (replicas - len(ready_at))
        moments.append(Moment(time, rate, work, replicas, min(ready, replicas)))
    return moments
