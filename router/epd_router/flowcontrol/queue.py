"""A request is admitted if the router has a place for it, and then waits in the queue while no engines can serve it.

It waits for a pool that is scaled to zero to start, or for a pod that has just become ready to describe itself.
`maxInFlight` bounds the number of requests that wait, and `requestTimeout` the wait.
"""

from collections.abc import Set
from typing import NamedTuple

from epd_connector.contracts.labels import Role
from epd_connector.contracts.router_config import ROLE_OF, Config, Fallback, Stage
from epd_router.errors import ApiError
from epd_router.flowcontrol.memory_limiter import Sheddable
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.in_flight import InFlight
from epd_router.telemetry.request_stats import RequestStats


class Admission:
    """This has a place for each request. One counts from when its body is in, so that an upload holds no place."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.admitted: set[Sheddable] = set()

    def admit(self, request: Sheddable) -> None:
        """Give the request a place, which may be that of one that has stalled, or raise 429."""
        if stalled := self.check():
            self.admitted.remove(stalled)
            stalled.shed(
                429,
                "The router is full, and this request's client or media host had stalled (router.limits.maxInFlight)",
            )
        self.admitted.add(request)

    def check(self) -> Sheddable | None:
        """Raise 429 if a new request would find no place. Return the stalled one that must give way, if any."""
        if len(self.admitted) < self._most:
            return None
        if stalled := next((request for request in self.admitted if request.is_stalled), None):
            return stalled
        raise ApiError.of(429, f"The router is serving {self._most} requests already (router.limits.maxInFlight)")


class Wait(NamedTuple):
    """This is a decision that a request waits, with the pools that it will use."""

    empty: frozenset[Role]
    running: frozenset[Role]


FOR_A_DESCRIPTION = Wait(frozenset(), frozenset())


def wait_for_pools(
    config: Config, wanted: Set[Stage], fallback: Fallback, running: Set[Role], usable: Set[Role]
) -> Wait | None:
    """Decide that a request waits, if the pools that start on demand would make it possible to serve it.

    `running` are the pools that have a pod, and `usable` those with one that this request may still call.
    """
    stages = {stage for stage in wanted if ROLE_OF[stage] in config.roles}
    hoped = usable | (config.held_for - running)
    if _can_serve(usable, stages, fallback) or not _can_serve(hoped, stages, fallback):
        return None
    needed: frozenset[Role] = frozenset(ROLE_OF[stage] for stage in stages)
    if "decode" not in hoped:
        needed |= {"prefill"}
    return Wait(needed - running, needed & running)


def _can_serve(roles: Set[Role], stages: Set[Stage], fallback: Fallback) -> bool:
    can_respond = "decode" in roles or "prefill" in roles
    return can_respond and all(ROLE_OF[stage] in roles or fallback.allows(stage) for stage in stages)


class Queue:
    """This is the one place where requests wait. They count as work for their pools meanwhile, which starts those."""

    def __init__(self, endpoints: EndpointRegistry, in_flight: InFlight) -> None:
        self._endpoints, self._in_flight = endpoints, in_flight
        self.waiting = 0

    async def wait(self, wait: Wait, items: int, stats: RequestStats) -> None:
        """Return when the endpoints have changed. The caller then schedules again."""
        self.waiting += 1
        self._in_flight.expected.update(wait.running)
        try:
            with self._in_flight.on() as usage:
                for role in wait.empty:
                    usage.need(role, items if role == "encoder" else 1)
                stats.awaited = wait.empty
                await self._endpoints.changed.wait()
                stats.awaited = frozenset()
        finally:
            self.waiting -= 1
            self._in_flight.expected.subtract(wait.running)
