"""Which engines serve a request."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from blake3 import blake3

from epd_router.pods import Engine, Inbox
from epd_router.settings import Fallback, Role, Stage

_Place = TypeVar("_Place", Engine, Inbox)


class Load:
    """This router's requests in flight on each engine, and on each DP rank that the router picks."""

    def __init__(self) -> None:
        self._counts: Counter[Engine | Inbox] = Counter()

    def of(self, place: Engine | Inbox) -> int:
        return self._counts[place]

    def lightest(self, places: Iterable[_Place]) -> _Place | None:
        # Ties are broken by chance, or idle routers would all pick the same pod.
        return min(places, key=lambda place: (self.of(place), random.random()), default=None)

    @contextmanager
    def on(self, place: Engine | Inbox | None) -> Iterator[None]:
        if place is None:
            yield
            return
        self._counts[place] += 1
        try:
            yield
        finally:
            self._counts[place] -= 1
            if not self._counts[place]:
                del self._counts[place]


@dataclass(frozen=True)
class Lineup:
    """Engines of one fingerprint, all chosen before any is called, so that a producer can be told its consumer."""

    encoders: Sequence[Engine]
    prefill: Engine | None
    server: Engine
    """Writes the answer: a decode engine, or a prefill engine that stands in for one."""
    missing: tuple[Stage, ...]
    """The stages that the request wants and that have no engine here."""
    inbox: Inbox | None
    """The reader's rank that encoders push to, if they push."""

    @property
    def reader(self) -> Engine:
        """Computes the prompt."""
        return self.prefill or self.server


def lineups(engines: Sequence[Engine], stages: Collection[Stage], load: Load) -> list[Lineup]:
    """One for each fingerprint that can answer: the most complete first, and of those the least loaded."""
    groups: dict[str, dict[Role, list[Engine]]] = {}
    for engine in engines:
        groups.setdefault(engine.fingerprint, {"encoder": [], "prefill": [], "decode": []})[engine.role].append(engine)
    found = [lineup for pools in groups.values() if (lineup := _lineup(pools, stages, load))]
    return sorted(found, key=lambda one: ("decode" in one.missing, len(one.missing), load.of(one.server)))


def _lineup(pools: dict[Role, list[Engine]], stages: Collection[Stage], load: Load) -> Lineup | None:
    prefill, decode = load.lightest(pools["prefill"]), load.lightest(pools["decode"])
    server = decode or prefill
    if server is None:
        return None
    present: dict[Stage, object] = {"encode": pools["encoder"], "prefill": prefill, "decode": decode}
    prefill = prefill if decode and "prefill" in stages else None
    return Lineup(
        encoders=pools["encoder"] if "encode" in stages else (),
        prefill=prefill,
        server=server,
        missing=tuple(stage for stage, there in present.items() if stage in stages and not there),
        inbox=load.lightest((prefill or server).inboxes),
    )


def forbidden(lineup: Lineup, fallback: Fallback) -> Stage | None:
    """A missing stage whose work no other engine may do."""
    return next((stage for stage in lineup.missing if not fallback.allows(stage)), None)


def by_affinity(item_id: str, encoders: Iterable[Engine]) -> list[Engine]:
    """Rendezvous order: every router gets the same one, and a pod that leaves moves only its own items."""
    return sorted(encoders, key=lambda engine: blake3(f"{item_id} {engine.name}".encode()).digest())
