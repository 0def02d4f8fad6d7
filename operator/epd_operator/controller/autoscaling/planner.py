"""Decides how many pods an autoscaled pool should have. The caller keeps the history and the clock.

A pool grows when its work has stayed above the target and is not draining by itself, to at most twice its ready pods.
It shrinks to the highest count that was needed within the stabilization window, and never while pods load or a router
has not reported.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from epd_operator.api.engines import Autoscaling

TOLERANCE = 0.1
"""Work must be this far above the target before pods are added."""
HEADROOM = 0.25
"""The pods that remain must be this far below it, as fewer pods are slower and leave more work in flight."""
PATIENCE = 10.0
"""Work must stay above the target this long before pods are added, unless the window is shorter."""
HORIZON = 120.0
"""A backlog that is falling fast enough to be gone by then would be gone before a new pod could help."""
LONGEST_LOAD = 1800.0
"""After this, a pod that has not become ready no longer keeps the pool from shrinking."""
LONGEST_GAP = 30.0
"""After a longer gap between two decisions the history is dropped, as nothing is known of the work meanwhile."""


class PoolState(NamedTuple):
    """Holds what is known of one pool's pods."""

    replicas: int
    ready: int
    startup: float
    """The seconds from a pod's creation until it is ready."""
    is_proven: bool = True


class _Need(NamedTuple):
    at: float
    pods: int


class _Excess(NamedTuple):
    since: float
    work: float


@dataclass(frozen=True)
class History:
    """Holds what the next decision for one pool needs to know of the earlier ones."""

    at: float = -math.inf
    ready: int = 0
    needs: tuple[_Need, ...] = ()
    """These say when each count was last needed in the window. They fall, so there are at most maxReplicas."""
    excess: _Excess | None = None
    """This is the start of the present stretch of too much work for the same ready pods."""
    loading_since: float | None = None
    """This is when pods were last added, while some are not ready."""

    def lasts_until(self, now: float) -> bool:
        return 0 <= now - self.at <= LONGEST_GAP


def decide(
    policy: Autoscaling, history: History, now: float, *, replicas: int, ready: int, work: float, is_complete: bool
) -> tuple[int, History]:
    """Return the count and the new history. `work` sums the routers that responded, and `is_complete` says all did."""
    ready, excess = min(ready, replicas), None
    if work > _most_work(policy, replicas):
        goes_on = history.excess and history.lasts_until(now) and ready <= history.ready
        excess = history.excess if goes_on else _Excess(now, work)
    wanted = _growth(policy, excess, now, replicas, ready, work), enough_for(policy, work)
    count, history = stabilize(policy, history, now, replicas, ready, *wanted, is_complete=is_complete)
    return count, replace(history, excess=excess)


def enough_for(policy: Autoscaling, work: float) -> int:
    """Return the count that a pool may shrink to with this work in flight."""
    return _pods_for(policy, work / (1 - HEADROOM))


def stabilize(
    policy: Autoscaling,
    history: History,
    now: float,
    replicas: int,
    ready: int,
    least: int,
    enough: int,
    *,
    is_complete: bool,
) -> tuple[int, History]:
    """Return the count and the new history, for a pool that must grow to `least` pods and may shrink to `enough`."""
    if is_fresh := not history.lasts_until(now):
        history = History(loading_since=now if ready < replicas else None)
    ready, grown = min(ready, replicas), _clamped(policy, max(replicas, least))
    is_loading = history.loading_since is not None and now - history.loading_since < LONGEST_LOAD

    is_kept = is_fresh or not is_complete or is_loading or grown > replicas
    needed = grown if is_kept else min(grown, enough)
    needs = _remember(policy, history.needs, _Need(now, needed))
    wanted = _clamped(policy, min(grown, needs[0].pods))

    loading_since = now if wanted > replicas else history.loading_since if is_loading and ready < wanted else None
    return wanted, History(now, ready, needs, None, loading_since)


def _growth(policy: Autoscaling, excess: _Excess | None, now: float, replicas: int, ready: int, work: float) -> int:
    """Return the count that an excess of work asks for, or 0."""
    if not excess:
        return 0
    if not replicas:
        return 1
    if (lasted := now - excess.since) < min(PATIENCE, policy.stabilization_window):
        return 0
    expected = work - HORIZON * (excess.work - work) / lasted if work < excess.work and lasted else work
    # A queue grows for as long as pods are lacking, so its length says that some are, and not how many.
    return min(_pods_for(policy, expected), 2 * ready) if expected > _most_work(policy, replicas) else 0


def _remember(policy: Autoscaling, needs: tuple[_Need, ...], latest: _Need) -> tuple[_Need, ...]:
    oldest = latest.at - policy.stabilization_window
    return (*(need for need in needs if need.at > oldest and need.pods > latest.pods), latest)


def _most_work(policy: Autoscaling, replicas: int) -> float:
    return replicas * policy.in_flight_target * (1 + TOLERANCE)


def _pods_for(policy: Autoscaling, work: float) -> int:
    return math.ceil(work / policy.in_flight_target)


def _clamped(policy: Autoscaling, pods: int) -> int:
    return max(policy.min_replicas, min(policy.max_replicas, pods))
