"""The scheduler chooses the engines for one attempt at a request.

1. Each group that can respond makes one result. The prompt goes where its start was computed before, unless that engine
   is much busier than another, and the response comes from the decode engine with the least in flight.
2. Among the results that `router.fallback` allows, the one with the lowest cost wins. A request that its engine
   will refuse is not split.
3. Each item then goes to the encoder that owns it, unless that one is far busier than another.
"""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from epd_connector.contracts.router_config import ROLE_OF, Stage
from epd_router.engine_client.engine import Engine
from epd_router.scheduling import scorers
from epd_router.scheduling.filters import least_loaded
from epd_router.scheduling.types import UNSPLIT, Group, Load, SchedulingRequest, SchedulingResult

PREFIX_LOAD_MARGIN = 2
ENCODER_LOAD_MARGIN = 16


def schedule(request: SchedulingRequest, groups: Sequence[Group], load: Load) -> SchedulingResult | None:
    """Return the best result, which is `forbidden` only if all are, or None if no engine can respond."""
    results = [_schedule_in(group, request, load) for group in groups if group["decode"] or group["prefill"]]
    if not results:
        return None
    best = results[0]
    if len(results) > 1:
        best = min(results, key=lambda result: (result.forbidden is not None, scorers.cost(result, load)))
    if request.stages != UNSPLIT and not best.forbidden and _will_refuse(best.decode, request):
        return schedule(replace(request, stages=UNSPLIT), groups, load)
    return best


def prompt_pool(group: Group, stages: frozenset[Stage]) -> list[Engine]:
    """Return the group's engines among which the one that computes the prompt is chosen."""
    if group["decode"] and not ("prefill" in stages and "prefill" in group["decode"][0].stages and group["prefill"]):
        return group["decode"]
    return group["prefill"]


def pick_lightest(engines: Sequence[Engine], load: Load, seed: int) -> Engine:
    """Return one of the engines that have the least in flight."""
    lightest = least_loaded(engines, load) if len(engines) > 1 else engines
    return lightest[seed % len(lightest)]


def order_encoders(item_id: str, encoders: Sequence[Engine], load: Load) -> Sequence[Engine]:
    """Return the encoders in the order in which they are tried for an item."""
    if len(encoders) < 2:
        return encoders
    free = least_loaded(encoders, load, ENCODER_LOAD_MARGIN)
    return sorted(encoders, key=lambda engine: (engine not in free, scorers.affinity(item_id, engine)))


def _schedule_in(group: Group, request: SchedulingRequest, load: Load) -> SchedulingResult:
    prefill, decode = None, _pick_for_prompt(prompt_pool(group, request.stages), request, load)
    if decode.role == "prefill" and group["decode"]:
        prefill, decode = decode, pick_lightest(group["decode"], load, request.seed >> 16)
    stages = request.stages & decode.stages
    missing = tuple(stage for stage, role in ROLE_OF.items() if stage in stages and not group[role])
    forbidden = next((stage for stage in missing if not request.fallback.allows(stage)), None) if missing else None
    return SchedulingResult(group["encoder"] if "encode" in stages else (), prefill, decode, stages, missing, forbidden)


def _pick_for_prompt(engines: Sequence[Engine], request: SchedulingRequest, load: Load) -> Engine:
    if len(engines) < 2 or request.prefix_hash is None:
        return pick_lightest(engines, load, request.seed)
    free = least_loaded(engines, load, PREFIX_LOAD_MARGIN)
    for engine in request.prefix_engines:
        if engine in free:
            return engine
    # A start that is new to this router goes to a lightest engine, by a rule on which all routers agree.
    return min(least_loaded(free, load), key=partial(scorers.affinity, str(request.prefix_hash)))


def _will_refuse(engine: Engine, request: SchedulingRequest) -> bool:
    """Return whether the model is unknown or the output limit is past the context. No stage should work for that."""
    limit, context = request.output_limit, engine.description.max_model_len
    return bool(limit and context and limit > context) or not engine.description.serves(request.model)
