"""Runs one policy's trials in turn, on timed engines or in the simulator. Both keep what their router has learned."""

import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from benchmarks.proof.client import FALLBACK, Client
from epd_simulator.cluster import Cluster
from epd_simulator.hardware import Hardware
from epd_simulator.router import Outcome, Policy
from epd_simulator.workloads import Session
from rig.asking import Endpoint
from rig.stack import Stack
from rig.timed import Timed, running_timed

Trials = Sequence[Sequence[Session]]
_PAUSE = 100.0
"""Between two simulated trials, in milliseconds."""


class Figures(Struct, frozen=True):
    """These sum up a trial. Throughput is requests a second, from the first arrival to the last response's end."""

    throughput: float
    ttft: float
    tpot: float

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        seconds = (max(map(_end, outcomes)) - min(each.arrival for each in outcomes)) / 1000
        ttft, tpot = fmean(each.ttft for each in outcomes), fmean(each.tpot for each in outcomes)
        return cls(len(outcomes) / seconds, ttft, tpot)


class Measured(Struct, frozen=True):
    """This is one trial on timed engines."""

    outcomes: list[Outcome]
    faults: int
    """Fallbacks, and recomputations that the engines counted."""
    cpu: float
    """The share of the machine's cores that the pods and the client took. Near 1, they are the limit."""


def measure(timed: Timed, trials: Trials, folder: Path) -> Iterator[Measured]:
    """The router has no queue, which would refuse much of a burst."""
    with running_timed(timed, folder) as stack, stack.another_router(queues=False) as router:
        yield from measure_on(stack, [router], timed.stretch, trials)


def measure_on(
    stack: Stack, routers: Sequence[Endpoint], stretch: float, trials: Trials, until: float | None = None
) -> Iterator[Measured]:
    client, faults = Client(routers, stretch), _faults(stack, routers)
    for sessions in trials:
        start, used = time.monotonic(), _cpu_seconds(stack)
        outcomes = client.run(sessions, until)
        cpu = (_cpu_seconds(stack) - used) / (time.monotonic() - start) / len(os.sched_getaffinity(0))
        before, faults = faults, _faults(stack, routers)
        yield Measured(outcomes, max(faults - before, sum(each.path == FALLBACK for each in outcomes)), cpu)


def simulate(timed: Timed, trials: Trials, seed: int = 0) -> Iterator[list[Outcome]]:
    """Stretch the simulator's time too, or only the real router would start from wrong speeds and have to learn."""
    stretch, start = timed.stretch, 0.0
    cluster = Cluster(
        _slower(timed.hardware, stretch), timed.layout, Policy(timed.split, timed.stretched_slo, queues=False), seed
    )
    for sessions in trials:
        outcomes = cluster.run([Session(start + stretch * s.start, s.requests, stretch * s.interval) for s in sessions])
        start = (max(map(_end, outcomes)) + _PAUSE) / 1000
        yield [replace(o, arrival=o.arrival / stretch, ttft=o.ttft / stretch, tpot=o.tpot / stretch) for o in outcomes]


def _slower(hardware: Hardware, stretch: float) -> Hardware:
    model = hardware.model
    curves = {
        name: curve.slower(stretch) for name in ("step", "encode", "on_encoder") if (curve := getattr(model, name))
    }
    terms = {name: stretch * getattr(model, name) for name in ("attention", "context", "stream")}
    return dataclasses.replace(
        hardware,
        model=dataclasses.replace(model, **curves, **terms),
        gigabits=hardware.gigabits / stretch,
        media_time=hardware.media_time * stretch,
        call_time=hardware.call_time * stretch,
    )


def _end(outcome: Outcome) -> float:
    return outcome.arrival + outcome.ttft + outcome.tpot * max(1, outcome.request.output - 1)


def _cpu_seconds(stack: Stack) -> float:
    return time.process_time() + sum(sum(process.cpu_times()[:2]) for process in stack.processes())


def _faults(stack: Stack, routers: Sequence[Endpoint]) -> int:
    recomputed = sum(pod.recomputed() for pods in stack.pools.values() for pod in pods)
    return round(recomputed + sum(router.metric("epd_router_fallbacks_total") for router in routers))
