"""Each pool's work in flight, by which it is scaled."""

import time
from collections import Counter, deque
from collections.abc import Callable
from typing import get_args

from epd_connector.contracts.labels import Role

TICK = 1_000_000_000
TICKS = 5
"""The mean reaches back this many marks: between 4 and 5 s."""


class Meter:
    """A count and its recent mean. Whole nanoseconds, so that an idle pool's is exactly 0 and a steady one's exact."""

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
        """Never less than the count, so that new work shows at once."""
        self._mark(now := self._clock())
        start, before = self._marks[0]
        return max(float(self._count), (self._offset + self._count * now - before) / (now - start))

    def _mark(self, now: int) -> None:
        last = now // TICK * TICK
        for at in range(max(self._due, last - (TICKS - 1) * TICK), last + 1, TICK):
            self._marks.append((at, self._offset + self._count * at))
        self._due = last + TICK


class Work:
    def __init__(self) -> None:
        self.meters: dict[Role, Meter] = {role: Meter() for role in get_args(Role)}
        self.expected: Counter[Role] = Counter()
        """Requests that will need a pool when another has started. They keep it from stopping, and add no pods."""

    def of(self, role: Role) -> float:
        return max(self.meters[role].level(), float(self.expected[role] > 0))


class Claim:
    """One request's part in it."""

    __slots__ = ("_amounts", "_meters")

    def __init__(self, work: Work) -> None:
        self._meters = work.meters
        self._amounts: dict[Role, int] = {}

    def set(self, role: Role, amount: int) -> None:
        if change := amount - self._amounts.get(role, 0):
            self._amounts[role] = amount
            self._meters[role].add(change)

    def end_prompt(self) -> None:
        self.set("encoder", 0)
        self.set("prefill", 0)

    def release(self) -> None:
        for role, amount in self._amounts.items():
            if amount:
                self._meters[role].add(-amount)
        self._amounts.clear()
