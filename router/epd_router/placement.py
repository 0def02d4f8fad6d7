"""Which engines serve a request."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from blake3 import blake3

from epd_router.pods import Engine
from epd_router.settings import Fallback, Role, Stage


class Load:
    """This router's requests in flight on each engine."""

    def __init__(self) -> None:
        self._counts: Counter[Engine] = Counter()

    def of(self, engine: Engine) -> int:
        return self._counts[engine]

    def lightest(self, engines: Iterable[Engine]) -> Engine | None:
        # Ties are broken by chance, or idle routers would all pick the same pod.
        return min(engines, key=lambda engine: (self.of(engine), random.random()), default=None)

    @contextmanager
    def on(self, engine: Engine | None) -> Iterator[None]:
        if engine is None:
            yield
            return
        self._counts[engine] += 1
        try:
            yield
        finally:
            self._counts[engine] -= 1
            if not self._counts[engine]:
                del self._counts[engine]


@dataclass(frozen=True)
class Lineup:
    """Engines of one fingerprint, all chosen before any is called, so that a producer can be told its consumer."""

    encoders: Sequence[Engine]
    prefill: Engine | None
    server: Engine
    """Writes the answer: a decode engine, or a prefill engine that stands in for one."""
    missing: tuple[Stage, ...]
    """The stages that the request wants and that have no engine here."""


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
    return Lineup(
        encoders=pools["encoder"] if "encode" in stages else (),
        prefill=prefill if decode and "prefill" in stages else None,
        server=server,
        missing=tuple(stage for stage, there in present.items() if stage in stages and not there),
    )


def forbidden(lineup: Lineup, fallback: Fallback) -> Stage | None:
    """A missing stage whose work no other engine may do."""
    return next((stage for stage in lineup.missing if not fallback.allows(stage)), None)


def by_affinity(item_id: str, encoders: Iterable[Engine]) -> list[Engine]:
    """Rendezvous order: every router gets the same one, and a pod that leaves moves only its own items."""
    return sorted(encoders, key=lambda engine: blake3(f"{item_id} {engine.name}".encode()).digest())
