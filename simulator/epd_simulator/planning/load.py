"""A load is the requests that a plan is for, and their rate."""

import itertools
import math
import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from epd_simulator import traces
from epd_simulator.traces import Row
from epd_simulator.workloads import SPREAD, Request, Session, Sizes, poisson

PEAK = 300
"""A longer trace's rate is that of its busiest so many seconds."""
_DRAWN_ARRIVALS = 2000
_LONGEST = 4
"""Times the mean, which one request in a thousand would otherwise pass."""
_FEWEST_ROWS, _MOST_ROWS = 30, 20_000


class Load(Protocol):
    """This gives any number of requests, of which fewer are always the first of more."""

    @property
    def rate(self) -> float:
        """In requests a second."""

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its response have."""

    def sessions(self, count: int) -> Sequence[Session]:
        """Return requests that arrive at a mean rate of one a second."""


@dataclass(frozen=True)
class Described:
    """These requests arrive by chance and share nothing. Their sizes are spread around these means."""

    rate: float
    text: int
    images: float
    """With a fraction, that share of the requests has one more."""
    image_tokens: int
    output: int
    most_tokens: int
    """For a prompt and its response. It must be at least `usual`."""
    seed: int = 0

    @property
    def usual(self) -> int:
        """Return the mean tokens of a request that has the most images."""
        return max(1, self.text) + math.ceil(self.images) * self.image_tokens + self.output

    @property
    def longest(self) -> int:
        return min(self.most_tokens, _LONGEST * self.usual)

    def sessions(self, count: int) -> Sequence[Session]:
        return poisson(self._draw, count, self.seed)

    def _draw(self, generator: random.Random) -> list[Request]:
        """Near the model's limit the sizes vary less, so that their means hold."""
        images, longest = int(self.images + generator.random()), self.longest
        spread = min(SPREAD, math.log(longest / self.usual) / 2.5)
        sizes = Sizes(max(1, self.text), self.output, (images, images), self.image_tokens, spread)
        while True:
            (request,) = sizes(generator)
            if request.prompt.tokens + request.output <= longest:
                return [request]


@dataclass(frozen=True)
class Recorded:
    """These requests have a trace's sizes and its bursts."""

    rate: float
    rows: Sequence[Row]
    has_its_times: bool = True

    @property
    def longest(self) -> int:
        return max(max(row.prompt, sum(row.items) + row.cached) + row.output + 2 for row in self.rows)

    @classmethod
    def at_the_peak(cls, rows: Sequence[Row], scale: float = 1) -> Self:
        """Take the stretch that has the most tokens. If it has few requests, all the trace's arrive by chance."""
        rows = _without_ties(rows)
        times, peak = [row.seconds for row in rows], rows
        rate = (len(rows) - 1) / (times[-1] - times[0])
        if times[-1] - times[0] > PEAK:
            sums = list(itertools.accumulate((row.prompt + row.output for row in rows), initial=0))
            stretches = ((first, bisect_left(times, time + PEAK, first)) for first, time in enumerate(times))
            first, end = max(stretches, key=lambda each: sums[each[1]] - sums[each[0]])
            peak, rate = rows[first:end], (end - first) / PEAK
        if not (has_its_times := len(peak) >= _FEWEST_ROWS):
            generator = random.Random(0)
            starts = itertools.accumulate(generator.expovariate(1) for _ in range(max(len(rows), _DRAWN_ARRIVALS)))
            peak = [row._replace(seconds=start) for row, start in zip(_again_and_again(rows), starts, strict=False)]
        return cls(scale * rate, peak[:_MOST_ROWS], has_its_times)

    def sessions(self, count: int) -> Sequence[Session]:
        return traces.sessions_of(self.rows, count)


def _without_ties(rows: Sequence[Row]) -> list[Row]:
    """Spread the requests that have one time over the trace's shortest gap, as their times were rounded to that."""
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row.seconds)]
    gap = min(later[0].seconds - earlier[0].seconds for earlier, later in itertools.pairwise(groups))
    return [
        row._replace(seconds=row.seconds + gap * index / len(group)) if index else row
        for group in groups
        for index, row in enumerate(group)
    ]


def _again_and_again(rows: Sequence[Row]) -> Iterator[Row]:
    """A repeat shares no block with the rows before it."""
    for lap in itertools.count():
        yield from (row._replace(blocks=[hash((lap, block)) for block in row.blocks]) for row in rows)
