"""The sets of engines that could serve a request together, best first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epd_connector.contracts.labels import Role
from epd_connector.contracts.router_config import Fallback, Stage
from epd_router.engine_client.engine import Engine
from epd_router.scheduling.load import Load

SPILL_MARGINS: dict[Stage, int] = {"encode": 4, "prefill": 4, "decode": 12}
"""How many requests fewer a fingerprint must have on its engines, to be chosen although it lacks the stage."""

Choose = Callable[[Sequence[Engine]], Engine | None]


@dataclass(slots=True)
class Lineup:
    """Engines of one fingerprint, all chosen before any is called, so that a producer can be told its consumer."""

    encoders: Sequence[Engine]
    prefill: Engine | None
    server: Engine
    """Writes the answer: a decode engine, or a prefill engine that stands in for one."""
    stages: frozenset[Stage] = frozenset()
    """Those that should each have an engine of their own."""
    missing: tuple[Stage, ...] = ()
    """Those of them that have no engine here."""

    @property
    def reader(self) -> Engine:
        """Computes the prompt."""
        return self.prefill or self.server


def lineups(engines: Sequence[Engine], wanted: frozenset[Stage], load: Load, reader: Choose) -> list[Lineup]:
    """One for each fingerprint that can answer: the most complete first, unless it is much busier than another."""
    groups: dict[str, dict[Role, list[Engine]]] = {}
    for engine in engines:
        if engine.fingerprint not in groups:
            groups[engine.fingerprint] = {"encoder": [], "prefill": [], "decode": []}
        groups[engine.fingerprint][engine.role].append(engine)
    found = [lineup for pools in groups.values() if (lineup := _lineup(pools, wanted, load, reader))]
    if len(found) > 1:
        found.sort(key=lambda one: (_sits_out(one, load), _cost(one, load), len(one.missing)))
    return found


def _sits_out(lineup: Lineup, load: Load) -> bool:
    return load.is_backed_off(lineup.reader) or load.is_backed_off(lineup.server)


def _cost(lineup: Lineup, load: Load) -> int:
    return max(load.of(lineup.reader), load.of(lineup.server)) + sum(SPILL_MARGINS[stage] for stage in lineup.missing)


def _lineup(pools: dict[Role, list[Engine]], wanted: frozenset[Stage], load: Load, reader: Choose) -> Lineup | None:
    if not (servers := pools["decode"] or pools["prefill"]):
        return None
    stages = wanted & servers[0].stages
    if pools["prefill"] and pools["decode"] and "prefill" in stages:
        prefill, server = reader(pools["prefill"]), load.lightest(pools["decode"])
    else:
        prefill, server = None, reader(servers)
    if server is None:
        return None
    present: dict[Stage, object] = {"encode": pools["encoder"], "prefill": pools["prefill"], "decode": pools["decode"]}
    missing = tuple(stage for stage, there in present.items() if stage in stages and not there)
    return Lineup(pools["encoder"] if "encode" in stages else (), prefill, server, stages, missing)


def forbidden(lineup: Lineup, fallback: Fallback) -> Stage | None:
    """A missing stage whose work no other engine may do."""
    return next((stage for stage in lineup.missing if not fallback.allows(stage)), None)
