"""This is the day's traffic, and the moments at which its requests are simulated one by one.

The rate is a sine from 30% to 100% of a peak. The share of documents among chat requests is another, from 5% to 40%,
six hours later. Four bursts raise the rate by half over five minutes, hold it for 15, and fall as they rose.
"""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from benchmarks.grid.cells import CHAT, DOCUMENTS, FLEETS
from epd_connector.contracts.router_config import Slo
from epd_simulator.cluster import Cluster, Layout
from epd_simulator.router import REFUSED, Policy
from epd_simulator.workloads import Session, mixture, poisson

HOUR, DAY = 3600, 86_400
HARDWARE, SLO = FLEETS[1].hardware, Slo(2, 0.03)
RAMP, HOLD = 300, 900
BETWEEN_SAMPLES = 2400
TRIAL, FEWEST_REQUESTS = 24, 800
COUNTED = 0.3, 0.87


class Sample(NamedTuple):
    """A sample is a moment, which stands for so many of the day's requests."""

    time: float
    requests: float


class Served(NamedTuple):
    """These are shares of a sample's requests, with the cluster that served them."""

    met: float
    refused: float
    cluster: Cluster


@dataclass(frozen=True)
class Day:
    peak: float
    seed: int

    @cached_property
    def bursts(self) -> list[float]:
        """Return their starts. They do not overlap."""
        generator, length = random.Random(self.seed), 2 * RAMP + HOLD
        starts = sorted(generator.uniform(0, DAY - 4 * length) for _ in range(4))
        return [start + index * length for index, start in enumerate(starts)]

    def rate(self, time: float) -> float:
        burst = max(max(0, min(RAMP, time - start, start + 2 * RAMP + HOLD - time)) for start in self.bursts) / RAMP
        return self.peak * (0.65 - 0.35 * math.cos(math.tau * time / DAY)) * (1 + burst / 2)

    def documents(self, time: float) -> float:
        return 0.225 - 0.175 * math.cos(math.tau * (time - 6 * HOUR) / DAY)

    @cached_property
    def samples(self) -> list[Sample]:
        """Return a moment by chance from each stretch of the day. Those of a burst are five minutes long."""
        generator = random.Random(self.seed)
        edges = [start + offset for start in self.bursts for offset in range(0, 2 * RAMP + HOLD + 1, RAMP)]
        stretches = itertools.pairwise(sorted({*range(0, DAY + 1, BETWEEN_SAMPLES), *edges}))
        times = ((generator.uniform(start, end), end - start) for start, end in stretches)
        return [Sample(time, length * self.rate(time)) for time, length in times]

    def serve(self, time: float, layout: Layout) -> Served:
        """Simulate a moment's traffic on these engines. Every layout gets the same requests."""
        rate, cluster = self.rate(time), Cluster(HARDWARE, layout, Policy("auto", SLO), self.seed)
        sessions = mix(self.documents(time), max(FEWEST_REQUESTS, round(TRIAL * rate)), round(time) + self.seed * DAY)
        first, last = (1000 * share * sessions[-1].start / rate for share in COUNTED)
        counted = [each for each in cluster.run(sessions, rate) if first <= each.arrival <= last]
        met = sum(each.ttft <= 1000 * SLO.ttft and each.tpot <= 1000 * SLO.tpot for each in counted)
        return Served(met / len(counted), sum(each.path == REFUSED for each in counted) / len(counted), cluster)


def mix(documents: float, count: int, seed: int) -> Sequence[Session]:
    return poisson(mixture({CHAT: 1 - documents, DOCUMENTS: documents}), count, seed)
