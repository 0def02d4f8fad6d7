"""This runs the operator's own decisions through a day, every five seconds.

They get the work of every request, which the router's own meter counts. The speeds are those that the simulated router
learned in the last sample, so they are as noisy as those of a router that has just started.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from benchmarks.day.traffic import DAY, HARDWARE, HOLD, HOUR, RAMP, TRIAL, Day, mix
from epd_connector.contracts.labels import ROLES, Role
from epd_connector.contracts.work import Speeds, Timings, Workload
from epd_operator.api.cluster import Spec
from epd_operator.controller.autoscaling.cluster import ClusterPlanner
from epd_operator.controller.autoscaling.planner import PoolState
from epd_operator.controller.observe.routers import DemandReport
from epd_router.prediction.load import LoadTracker
from epd_router.prediction.work_meter import WorkMeter
from epd_simulator.cluster import Layout

MOST_GPUS, STARTUP, TICK = 32, 180, 5
DRAIN = 30
"""The seconds for which a pod that is removed still has its accelerator."""
FLAP = 900
"""A pool flaps if it turns round within so many seconds, and the traffic did not."""
WARM_UP = 1800
SPEC = Spec.model_validate(
    {"model": {"name": "m"}, "slo": {"ttft": "2s", "tpot": "30ms"}, "maxAccelerators": MOST_GPUS}
    | {role: {"autoscaling": {"maxReplicas": MOST_GPUS}} for role in ROLES}
)


class Scaled(NamedTuple):
    met: float
    gpu_hours: float
    changes: int
    flaps: int
    sizes: list[tuple[float, Layout]]
    """The pods that were wanted, from each time on."""


@dataclass
class _Pool:
    ready_at: list[float] = field(default_factory=lambda: [-np.inf] * 2)
    changes: list[tuple[float, int]] = field(default_factory=list)

    def state(self, now: float) -> PoolState:
        return PoolState(len(self.ready_at), sum(time <= now for time in self.ready_at), STARTUP)

    def resize(self, count: int, now: float) -> None:
        if (change := count - len(self.ready_at)) and now >= 0:
            self.changes.append((now, change))
        self.ready_at = (self.ready_at + [now + STARTUP] * change)[:count]


def _works(documents: float, seed: int) -> np.ndarray:
    """Return the work of many requests of one kind, a row each."""
    rows, tracker = [], LoadTracker()
    for session in mix(documents, 4000, seed):
        tracker.output = session.requests[0].output  # the router knows only the mean, and the sums are the same
        (meter := WorkMeter(tracker)).add(session.requests[0].prompt)
        rows.append(astuple(meter.total))
    return np.array(rows)


def scale(day: Day) -> Scaled:
    generator, kinds = np.random.default_rng(day.seed), (_works(0, day.seed), _works(1, day.seed))
    planner, pools, total = ClusterPlanner(), {role: _Pool() for role in ROLES}, Workload()
    samples, sizes, met, gpu_seconds = deque(day.samples), list[tuple[float, Layout]](), 0.0, 0.0
    served, served_at = day.serve(0, Layout(2, 2, 2)), -np.inf
    for now in range(-WARM_UP, DAY + TICK, TICK):
        states: dict[Role, PoolState] = {role: pool.state(now) for role, pool in pools.items()}
        while samples and samples[0].time <= now:
            served, served_at = day.serve(samples[0].time, Layout(*(each.ready for each in states.values()))), now
            met += served.met * samples.popleft().requests
        arrivals, share = TICK * day.rate(now), day.documents(now)
        for works, mean in zip(kinds, (arrivals * (1 - share), arrivals * share), strict=True):
            total = total.plus(Workload(*works[generator.integers(len(works), size=generator.poisson(mean))].sum(0)))
        total.late += arrivals * served.refused * (now < served_at + TRIAL)
        speeds = {role: Speeds(*each) for role, each in served.cluster.routers[0].tracker.speeds.of.items()}
        timings = Timings(speeds, HARDWARE.model.kv_tokens, HARDWARE.max_requests, now)
        report = DemandReport(dict.fromkeys(ROLES, 1), {}, True, now + 2 * WARM_UP, total, timings)
        for role, decision in planner.decide(SPEC, states, report, report.taken).items():
            pools[role].resize(decision.replicas, now)
        if now >= 0:
            sizes.append((now, layout := Layout(*(len(pool.ready_at) for pool in pools.values()))))
            gpu_seconds += TICK * sum(layout)
    changes = [change for pool in pools.values() for _, change in pool.changes]
    gpu_seconds -= DRAIN * sum(change for change in changes if change < 0)
    flaps = sum(_flaps(pool.changes, day) for pool in pools.values())
    return Scaled(met / sum(each.requests for each in day.samples), gpu_seconds / HOUR, len(changes), flaps, sizes)


def _flaps(changes: list[tuple[float, int]], day: Day) -> int:
    """Count the turns, but for those up while a burst rises and those down once it falls."""
    flaps = 0
    for (before, first), (after, second) in itertools.pairwise(changes):
        turns = [start + (0 if second > 0 else RAMP + HOLD) for start in day.bursts]
        is_explained = any(before - RAMP < turn < after for turn in turns)
        flaps += first * second < 0 and after - before < FLAP and not is_explained
    return flaps
