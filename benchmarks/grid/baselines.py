"""These are the policies that ours is compared with, as schedulers for the simulated router."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from epd_connector.contracts.router_config import Slo
from epd_router.engine_client.engine import Engine
from epd_router.scheduling.scheduler import schedule
from epd_router.scheduling.types import UNSPLIT, Group, Load, SchedulingRequest, SchedulingResult
from epd_simulator.router import Policy

LOCAL_TOKENS, LOCAL_SHARE = 2048, 0.7
PLAIN = ("auto", "least requests", "round-robin")


def policy(name: str, slo: Slo) -> Policy:
    """Return a new policy for one trial. None has the router's queue, so that only paths and placement differ."""
    turns = itertools.count()

    def round_robin(request: SchedulingRequest, groups: Sequence[Group], load: Load) -> SchedulingResult:
        return _whole(groups[0]["decode"][next(turns) % len(groups[0]["decode"])])

    chosen = {
        "auto": Policy("auto", slo),
        "two routers": Policy("auto", slo, routers=2),
        "always": Policy("always", slo),
        "thresholds": Policy("always", slo, schedule=thresholds),
        "round-robin": Policy(schedule=round_robin),
        "least requests": Policy(schedule=least_requests),
    }[name]
    return replace(chosen, queues=False)


def least_requests(request: SchedulingRequest, groups: Sequence[Group], load: Load) -> SchedulingResult:
    engines, first = groups[0]["decode"], request.seed % len(groups[0]["decode"])
    return _whole(min(engines[first:] + engines[:first], key=lambda engine: load.in_flight.get(engine, 0)))


def thresholds(request: SchedulingRequest, groups: Sequence[Group], load: Load) -> SchedulingResult | None:
    """Skip stages by Dynamo's rule for prefill and SGLang's for encoders. Our cost model then picks the engines."""
    prompt, stages = request.prompt, request.stages
    if len(prompt.items) == 1:
        stages -= {"encode"}
    local = schedule(replace(request, stages=stages - {"prefill"}), groups, load)
    if local and prompt.tokens - local.cached < min(LOCAL_TOKENS, LOCAL_SHARE * prompt.tokens):
        return local
    return schedule(replace(request, stages=stages), groups, load)


def _whole(engine: Engine) -> SchedulingResult:
    return SchedulingResult((), {}, None, engine, UNSPLIT, {}, (), None, 0, 0.0)
