"""How busy each engine is, as far as this router can tell."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from epd_router.engine_client.engine import Engine

_LONGEST_BACK_OFF = 8
"""In rounds of the pool."""


class Load:
    """This router's requests in flight on each engine.

    An engine that fails at once has none, and would look the best. So each failure makes it sit out as many turns as
    its pool has engines, and it gets no more than an equal share. A turn is one request's choice of engines.
    """

    def __init__(self) -> None:
        self.counts: dict[Engine, int] = {}
        self._turn = 0
        self._back_at: dict[Engine, int] = {}

    def next_turn(self) -> None:
        self._turn += 1
        if self._back_at:
            self._back_at = {engine: turn for engine, turn in self._back_at.items() if turn > self._turn}

    def back_off(self, engine: Engine, engines: Sequence[Engine]) -> None:
        pool = sum(one.role == engine.role for one in engines)
        if pool > 1:
            back_at = self._back_at.get(engine, self._turn) + pool
            self._back_at[engine] = min(back_at, self._turn + _LONGEST_BACK_OFF * pool)

    def is_backed_off(self, engine: Engine) -> bool:
        return engine in self._back_at

    def of(self, engine: Engine) -> int:
        return self.counts.get(engine, 0)

    def lightest(self, engines: Sequence[Engine]) -> Engine | None:
        if len(engines) < 2:
            return engines[0] if engines else None
        return random.choice(self.within(0, engines))  # by chance, or idle routers would all pick the same pod

    def within(self, margin: int, engines: Sequence[Engine]) -> list[Engine]:
        """Those with at most this many more than the lightest. One that sits out counts only if all do."""
        if self._back_at:
            engines = [engine for engine in engines if engine not in self._back_at] or engines
        most = min(map(self.of, engines)) + margin
        return [engine for engine in engines if self.of(engine) <= most]

    def on(self, engine: Engine | None) -> "Counted":
        return Counted(self.counts, engine)


@dataclass(slots=True)
class Counted:
    counts: dict[Engine, int]
    engine: Engine | None

    def __enter__(self) -> None:
        if self.engine:
            self.counts[self.engine] = self.counts.get(self.engine, 0) + 1

    def __exit__(self, *_: object) -> None:
        if self.engine and (left := self.counts.pop(self.engine) - 1):
            self.counts[self.engine] = left

    def move_to(self, engine: Engine) -> None:
        self.__exit__()
        self.engine = engine
        self.__enter__()
