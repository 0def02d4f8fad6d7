"""Keeps a request waiting while a pool that is scaled to zero starts. `requestTimeout` bounds the wait."""

from collections.abc import Set
from typing import NamedTuple

from epd_connector.contracts.labels import Role
from epd_connector.contracts.router_config import ROLE_OF, Fallback, Stage
from epd_router.cluster import Cluster
from epd_router.pipeline.failures import Failures
from epd_router.state.in_flight import Claim
from epd_router.telemetry.request_stats import RequestStats


class Hold(NamedTuple):
    """The pools that a waiting request will use."""

    empty: frozenset[Role]
    running: frozenset[Role]


FOR_A_DESCRIPTION = Hold(frozenset(), frozenset())
"""For the moment between a pod's becoming ready and its saying what it serves."""


def hold_for(cluster: Cluster, failures: Failures, wanted: Set[Stage], fallback: Fallback) -> Hold | None:
    """For a request that cannot be served now. None unless pods of the pools in `held_for` would change that."""
    config, endpoints = cluster.config, cluster.endpoints
    if not config.held_for or endpoints.is_sleeping or failures.has_had_a_try:
        return None
    stages = {stage for stage in wanted if ROLE_OF[stage] in config.roles}
    running = {engine.role for engine in endpoints.every_engine()}
    usable = {engine.role for engine in failures.remaining()}
    hoped = usable | (config.held_for - running)
    if _can_serve(usable, stages, fallback) or not _can_serve(hoped, stages, fallback):
        return None
    needed: frozenset[Role] = frozenset(ROLE_OF[stage] for stage in stages)
    if "decode" not in hoped:
        needed |= {"prefill"}
    return Hold(needed - running, needed & running)


async def wait(cluster: Cluster, hold: Hold, items: int, stats: RequestStats) -> None:
    """Until the roster changes. The caller then chooses again."""
    claim = Claim(cluster.work)
    for role in hold.empty:
        claim.set(role, items if role == "encoder" else 1)
    cluster.work.expected.update(hold.running)
    stats.awaited = hold.empty
    try:
        with cluster.metrics.waiting.track_inprogress():
            await cluster.endpoints.changed.wait()
        stats.awaited = frozenset()
    finally:
        cluster.work.expected.subtract(hold.running)
        claim.release()


def _can_serve(roles: Set[Role], stages: Set[Stage], fallback: Fallback) -> bool:
    has_server = "decode" in roles or "prefill" in roles
    return has_server and all(ROLE_OF[stage] in roles or fallback.allows(stage) for stage in stages)
