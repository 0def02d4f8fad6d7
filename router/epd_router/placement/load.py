"""How busy each engine is, as far as this router can tell."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from epd_router.engines.engine import Engine


class Load:
    """This router's requests in flight on each engine."""

    def __init__(self) -> None:
        self.counts: dict[Engine, int] = {}

    def of(self, engine: Engine) -> int:
        return self.counts.get(engine, 0)

    def lightest(self, engines: Sequence[Engine]) -> Engine | None:
        if len(engines) < 2:
            return engines[0] if engines else None
        return random.choice(self.within(0, engines))  # by chance, or idle routers would all pick the same pod

    def within(self, margin: int, engines: Sequence[Engine]) -> list[Engine]:
        """Those with at most this many more than the lightest."""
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
