"""This module says how long a pod takes to stop, in whole seconds: it leaves routing, drains, and cleans up."""

import math
from dataclasses import dataclass

from epd_operator.api.cluster import Spec

_LEAVING_ROUTING = 5
"""A pod is told to stop at the same moment as the routers, or the Service's proxies, are told that it goes."""

_TEARDOWN = 15
"""vLLM gives its workers 9 s to exit after the drain."""

_LAST_PROCESSES = 5
"""Python's resource tracker outlives vLLM, to remove its shared memory."""


@dataclass(frozen=True)
class Stopping:
    """A Stopping holds the seconds that each step of a pod's termination may take."""

    pre_stop: int
    drain: int
    clean_up: int = 0

    @property
    def grace_period(self) -> int:
        return self.pre_stop + self.drain + self.clean_up + _TEARDOWN

    @property
    def grace_period_when_hung(self) -> int:
        """Return the grace period after a failed probe. A server that does not respond gets no time to drain."""
        return self.grace_period - self.drain


def engine_stopping(spec: Spec) -> Stopping:
    """Return an engine's times. By default its drain outlasts every request, though an idle one ends at once."""
    drain = math.ceil(spec.engine.drain_timeout or spec.router.limits.request_timeout)
    return Stopping(min(_LEAVING_ROUTING, drain), drain, spec.engine.profile.clean_up_seconds)


def follower_stopping(spec: Spec) -> Stopping:
    """Return a follower's times. It is told to stop with its leader, but begins only when that has gone."""
    leader = engine_stopping(spec)
    return Stopping(leader.pre_stop, leader.drain + _TEARDOWN, max(leader.clean_up, _LAST_PROCESSES))


def router_stopping(spec: Spec) -> Stopping:
    """Return a router's times. It holds no accelerator, so it can wait for its longest request."""
    return Stopping(_LEAVING_ROUTING, math.ceil(spec.router.limits.request_timeout))
