"""How many pods an autoscaled pool should have. Pure: the caller keeps the history and the clock."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from epd_operator.api.engines import Autoscaling

TOLERANCE = 0.1
"""How far above the target work must be before pods are added."""
HEADROOM = 0.25
"""How far below it the pods that remain must be. Fewer pods answer more slowly, which leaves more work in flight."""
PATIENCE = 10.0
"""How long work must stay above the target before pods are added, unless the window is shorter."""
HORIZON = 120.0
"""A backlog that is falling fast enough to be gone by then would be gone before a new pod could help."""
LONGEST_LOAD = 1800.0
"""After this, a pod that has not become ready no longer keeps the pool from shrinking."""
LONGEST_GAP = 30.0
"""Between two decisions. Nothing is known about the work in a longer one."""


class _Need(NamedTuple):
    at: float
    pods: int


class _Excess(NamedTuple):
    since: float
    work: float


@dataclass(frozen=True)
class History:
    at: float = -math.inf
    ready: int = 0
    needs: tuple[_Need, ...] = ()
    """When each number of pods was last needed within the window. They fall, so there are at most maxReplicas."""
    excess: _Excess | None = None
    """The start of the present stretch of too much work for the same ready pods."""
    loading_since: float | None = None
    """When pods were last added, while some are not ready."""


def decide(
    policy: Autoscaling, history: History, now: float, *, replicas: int, ready: int, work: float, is_whole: bool
) -> tuple[int, History]:
    """`work` is the sum over the routers that answered, and `is_whole` says that all did."""
    is_fresh = not 0 <= now - history.at <= LONGEST_GAP
    if is_fresh:
        history = History(ready=ready, loading_since=now if ready < replicas else None)
    ready = min(ready, replicas)
    is_loading = history.loading_since is not None and now - history.loading_since < LONGEST_LOAD

    excess = None
    if work > _most_work(policy, replicas):
        excess = history.excess if history.excess and ready <= history.ready else _Excess(now, work)
    grown = _clamped(policy, max(replicas, _growth(policy, excess, now, replicas, ready, work)))

    is_kept = is_fresh or not is_whole or is_loading or grown > replicas
    needed = grown if is_kept else min(grown, _pods_for(policy, work / (1 - HEADROOM)))
    needs = _remember(policy, history.needs, _Need(now, needed))
    wanted = _clamped(policy, min(grown, needs[0].pods))

    loading_since = now if wanted > replicas else history.loading_since if is_loading and ready < wanted else None
    return wanted, History(now, ready, needs, excess, loading_since)


def _growth(policy: Autoscaling, excess: _Excess | None, now: float, replicas: int, ready: int, work: float) -> int:
    """The pods that too much work asks for, or 0."""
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
    return replicas * policy.target_in_flight * (1 + TOLERANCE)


def _pods_for(policy: Autoscaling, work: float) -> int:
    return math.ceil(work / policy.target_in_flight)


def _clamped(policy: Autoscaling, pods: int) -> int:
    return max(policy.min_replicas, min(policy.max_replicas, pods))
