"""This is the router's one count of work in flight. The scheduler, `/epd/demand` and the metrics all read it.

Whatever gives an engine work holds a `Usage`, and records two things in it:

- The engines that it is *placed* on. These count from when they are chosen, so that requests which arrive together do
  not all pick the same idle engines, and so that no pod is put to sleep under a request that is due to call it.
- The pools that it *needs* at the moment. Pools are scaled by this, so a stage counts only while it runs or is waited
  for, and for its own pool even if another engine stands in.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Self, get_args

from epd_connector.contracts.labels import Role
from epd_router.engine_client.engine import Engine

TICK = 1_000_000_000
TICKS = 5
"""The mean reaches back this many marks: between 4 and 5 s."""
_LONGEST_BACKOFF = 8
"""In rounds of the pool."""


class Meter:
    """A meter has a count and its recent mean. It works in whole nanoseconds, so that an idle pool's is exactly 0."""

    __slots__ = ("_clock", "_count", "_due", "_marks", "_offset")

    def __init__(self, clock: Callable[[], int] = time.monotonic_ns) -> None:
        self._clock = clock
        self._count = self._offset = 0
        """The count's integral up to time t is offset + count * t."""
        self._marks: deque[tuple[int, int]] = deque(maxlen=TICKS)
        self._due = clock() // TICK * TICK - TICKS * TICK

    def add(self, amount: int) -> None:
        if (now := self._clock()) >= self._due:
            self._mark(now)
        self._count += amount
        self._offset -= amount * now

    def level(self) -> float:
        """Return the mean, or the count if that is higher, so that new work shows at once."""
        self._mark(now := self._clock())
        start, before = self._marks[0]
        return max(float(self._count), (self._offset + self._count * now - before) / (now - start))

    def _mark(self, now: int) -> None:
        last = now // TICK * TICK
        for at in range(max(self._due, last - (TICKS - 1) * TICK), last + 1, TICK):
            self._marks.append((at, self._offset + self._count * at))
        self._due = last + TICK


class InFlight:
    """This sums every `Usage` of the router, by engine and by pool."""

    def __init__(self) -> None:
        self.by_engine: dict[Engine, int] = {}
        self.meters: dict[Role, Meter] = {role: Meter() for role in get_args(Role)}
        self.expected: Counter[Role] = Counter()
        """Waiting requests that will need a pool later. They keep it from stopping, but add no pods."""

    def of_pool(self, role: Role) -> float:
        return max(self.meters[role].level(), float(self.expected[role] > 0))

    def by_pod(self) -> dict[str, int]:
        pods: Counter[str] = Counter()
        for engine, count in self.by_engine.items():
            pods[engine.name] += count
        return dict(pods)

    def on(self, *engines: Engine | None) -> "Usage":
        usage = Usage(self)
        for engine in filter(None, engines):
            usage.place(engine)
        return usage


class Usage:
    """A usage is one attempt's or one call's part of the work in flight. It ends with its `with` block."""

    __slots__ = ("_amounts", "_by_engine", "_engines", "_meters")

    def __init__(self, total: InFlight) -> None:
        self._by_engine, self._meters = total.by_engine, total.meters
        self._engines: list[Engine] = []
        self._amounts: dict[Role, int] = {}

    def place(self, engine: Engine) -> None:
        self._engines.append(engine)
        self._by_engine[engine] = self._by_engine.get(engine, 0) + 1

    def leave(self, engine: Engine) -> None:
        self._engines.remove(engine)
        if left := self._by_engine.pop(engine) - 1:
            self._by_engine[engine] = left

    def need(self, role: Role, amount: int) -> None:
        """Set how much of the pool's work this is: items for encoders, and requests for the others."""
        if change := amount - self._amounts.get(role, 0):
            self._amounts[role] = amount
            self._meters[role].add(change)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._engines:
            self.leave(self._engines[-1])
        for role in self._amounts:
            self.need(role, 0)


class Backoff:
    """This corrects the count for an engine that fails at once, which has nothing in flight and would look the best.

    Each failure makes it sit out as many turns as its pool has engines, so it gets no more than an equal share. A turn
    is one request's choice of engines.
    """

    def __init__(self) -> None:
        self._turn = 0
        self.until: dict[Engine, int] = {}
        """The engines that sit out, with the turn at which each is back."""

    def next_turn(self) -> None:
        self._turn += 1
        if self.until:
            self.until = {engine: turn for engine, turn in self.until.items() if turn > self._turn}

    def add(self, engine: Engine, engines: Sequence[Engine]) -> None:
        pool = sum(one.role == engine.role for one in engines)
        if pool > 1:
            self.until[engine] = min(self.until.get(engine, self._turn) + pool, self._turn + _LONGEST_BACKOFF * pool)
