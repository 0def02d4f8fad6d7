"""The scheduler chooses the path and the engines for one attempt at a request.

1. Each group that can respond makes one result: its cheapest path, by the cost model in `scorers`.
2. There are several groups only during a rollout. Among the results that `router.fallback` allows, one that lacks a
   stage wins only if its engines are much less busy. A request that its engine will refuse is not split.
3. When a stage has ended, the engines of the next are chosen again, as the load has changed meanwhile.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from epd_connector.contracts.router_config import ROLE_OF, Stage
from epd_router.engine_client.engine import Engine
from epd_router.scheduling import filters
from epd_router.scheduling.paths import PathFinder
from epd_router.scheduling.scorers import by_affinity
from epd_router.scheduling.types import UNSPLIT, Group, Load, SchedulingRequest, SchedulingResult

FALLBACK_MARGINS: dict[Stage, int] = {"encode": 4, "prefill": 4, "decode": 12}
"""How many requests fewer a group must have on its engines, to be chosen although it lacks the stage."""


def schedule(request: SchedulingRequest, groups: Sequence[Group], load: Load) -> SchedulingResult | None:
    """Return the best result, which is `forbidden` only if all are, or None if no engine can respond."""
    results = [_schedule_in(group, request, load) for group in groups if group["decode"] or group["prefill"]]
    if not results:
        return None
    best = results[0] if len(results) == 1 else _best_of(results, load)
    if request.stages != UNSPLIT and not best.forbidden and _will_refuse(best.decode, request):
        return schedule(replace(request, stages=UNSPLIT), groups, load)
    return best


def after_prefill(
    request: SchedulingRequest, prefill: Engine | None, engines: list[Engine], load: Load, *, has_bytes: bool
) -> Engine:
    """Choose among these the engine that reads the pages and responds."""
    if len(engines) == 1:
        return engines[0]
    finder = PathFinder(request, {"encoder": [], "prefill": [], "decode": engines}, UNSPLIT, load)
    return finder.decode_after(prefill, has_bytes=has_bytes).engine


def order_encoders(item_id: str, result: SchedulingResult, load: Load) -> Sequence[Engine]:
    """Return the encoders in the order in which they are tried for an item: the chosen one, and then its owners."""
    if len(result.encoders) < 2:
        return result.encoders
    owners = [each.engine for each in by_affinity(item_id, [load.tracker.of(one) for one in result.encoders])]
    return sorted(owners, key=lambda engine: (engine != result.encoder_of.get(item_id), engine in load.backed_off))


def _schedule_in(group: Group, request: SchedulingRequest, load: Load) -> SchedulingResult:
    stages = request.stages & (group["decode"] or group["prefill"])[0].stages
    finder = PathFinder(request, group, stages, load)
    path = finder.cheapest()
    decode, skipped = path.decode.engine, finder.skipped(path)
    prefill = path.prefill.engine if path.prefill else None
    if skipped:
        stages -= {"prefill" if stage == "decode" else stage for stage in skipped}
    missing = tuple(stage for stage, role in ROLE_OF.items() if stage in stages and not group[role])
    forbidden = next((stage for stage in missing if not may_fall_back(stage, request, prefill, decode)), None)
    encoders, encoder_of = (group["encoder"], path.encoding.encoder_of) if path.encoding else ((), {})
    cached = (path.prefill or path.decode).cached
    return SchedulingResult(
        encoders, encoder_of, prefill, decode, stages, skipped, missing, forbidden, cached, path.cost, finder.hold(path)
    )


def may_fall_back(stage: Stage, request: SchedulingRequest, *engines: Engine | None) -> bool:
    """Return whether these engines may do the work of a stage that has none, and are able to."""
    is_able = stage != "encode" or all(filters.has_tower(one, request.prompt.items) for one in engines if one)
    return is_able and request.fallback.allows(stage)


def _best_of(results: Sequence[SchedulingResult], load: Load) -> SchedulingResult:
    def rank(result: SchedulingResult) -> tuple[bool, bool]:
        return bool(result.forbidden), result.prompt_engine in load.backed_off or result.decode in load.backed_off

    def busyness(result: SchedulingResult) -> tuple[int, int]:
        requests = max(load.in_flight.get(engine, 0) for engine in (result.prompt_engine, result.decode))
        return requests + sum(FALLBACK_MARGINS[stage] for stage in result.missing), len(result.missing)

    best = min(results, key=lambda result: (rank(result), busyness(result)))
    alike = [result for result in results if (rank(result), result.missing) == (rank(best), best.missing)]
    return min(alike, key=lambda result: result.cost)


def _will_refuse(engine: Engine, request: SchedulingRequest) -> bool:
    """Return whether the model is unknown or the output limit is past the context. No stage should work for that."""
    limit, context = request.prompt.output_limit, engine.description.max_model_len
    return bool(limit and context and limit > context) or not engine.description.serves(request.model)
