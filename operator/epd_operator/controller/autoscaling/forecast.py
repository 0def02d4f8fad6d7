"""Forecasts a cluster's work and speeds for the time at which a pod that is added now would be ready.

Each kind of work has a line through its rates of the last minutes. Only that part of a rise counts which chance does
not explain, so steady traffic gives its mean, and a rise is met before the engines are full. A fall is not anticipated.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, linear_regression

from msgspec.structs import astuple, fields, replace

from epd_connector.contracts.work import Speeds, Timings, Workload

REMEMBERED = 240.0
RECENT = 30.0
SHORTEST_SAMPLE = 5.0
SPEEDS_REMEMBERED = 900.0
LINKS_REMEMBERED = 3600.0
"""These five are seconds. Overlap hides most of a transfer, so what is learned of a link varies by several times."""
DEVIATIONS = 2.5
MOST_RISE = 1.3
"""Of the forecast over the recent rate. A line would take one step up for the start of a climb."""
_FEWEST_FOR_A_LINE = 6
_MEMORIES = [LINKS_REMEMBERED if each.name in ("kv", "embeddings") else SPEEDS_REMEMBERED for each in fields(Speeds)]


class Forecast:
    """Keeps the recent rates of one cluster's work."""

    def __init__(self) -> None:
        self._last: tuple[float, Workload] | None = None
        self._rates: deque[tuple[float, Workload]] = deque()

    def add(self, now: float, total: Workload) -> None:
        """Take note of the sums of all work so far."""
        if self._last and (passed := now - self._last[0]) >= SHORTEST_SAMPLE:
            self._rates.append((now - passed / 2, Workload().plus(total.plus(self._last[1], -1), 1 / passed)))
        elif self._last:
            return
        self._last = now, total
        while self._rates and self._rates[0][0] < now - REMEMBERED:
            self._rates.popleft()

    def recent(self) -> Workload:
        """Return the mean rates of the last half minute."""
        rates = [astuple(rate) for time, rate in self._rates if time > self._rates[-1][0] - RECENT]
        return Workload(*(max(0.0, fmean(kind)) for kind in zip(*rates, strict=True)))

    def after(self, seconds: float) -> Workload | None:
        """Return the rates to be ready for in so many seconds, or None in the first half minute."""
        if len(self._rates) < _FEWEST_FOR_A_LINE:
            return None
        times = [time - self._rates[-1][0] for time, _ in self._rates]
        kinds = zip(*(astuple(rate) for _, rate in self._rates), strict=True)
        return Workload(*(max(0.0, _extrapolate(times, rates, seconds)) for rates in kinds))


class MeanTimings:
    """Evens out what a router has learned, which varies from minute to minute. At first it follows closely."""

    def __init__(self) -> None:
        self.mean: Timings | None = None
        self._at = self._learned_for = 0.0

    def add(self, now: float, timings: Timings) -> None:
        mean, passed, self._at = self.mean, min(RECENT, now - self._at), now
        if mean and timings.calls != mean.calls and passed > 0:
            self._learned_for += passed
            weights = [min(1.0, passed / min(memory, self._learned_for / 4)) for memory in _MEMORIES]
            speeds = {role: _between(mean.speeds.get(role, new), new, weights) for role, new in timings.speeds.items()}
            self.mean = replace(timings, speeds=speeds)
        elif not mean:
            self.mean = timings


def _between(old: Speeds, new: Speeds, weights: Sequence[float]) -> Speeds:
    kinds = zip(astuple(old), astuple(new), weights, strict=True)
    return Speeds(*(one * (two / one) ** weight for one, two, weight in kinds))


def _extrapolate(times: Sequence[float], rates: Sequence[float], horizon: float) -> float:
    mean, middle = fmean(rates), fmean(times)
    slope, intercept = linear_regression(times, rates)
    errors = [rate - intercept - slope * time for time, rate in zip(times, rates, strict=True)]
    chance = DEVIATIONS * math.sqrt(sum(error * error for error in errors) / (len(errors) - 2))
    rise = slope - chance / math.sqrt(sum((time - middle) ** 2 for time in times))
    latest = [rate for time, rate in zip(times, rates, strict=True) if time > -RECENT]
    recent = fmean(latest)
    return max(
        mean, recent - chance / math.sqrt(len(latest)), min(mean + rise * (horizon - middle), MOST_RISE * recent)
    )
