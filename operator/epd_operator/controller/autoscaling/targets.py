"""Follows the routers' reports, and says how many pods each pool needs for `spec.slo`.

That is what `sizing` says of the forecast work, with headroom for the time that a pod takes to start, and with a
correction for whatever makes requests late that the sizing does not know of.
"""

import math
from collections.abc import Mapping

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.controller.autoscaling.forecast import RECENT, Forecast, MeanTimings
from epd_operator.controller.autoscaling.planner import PoolState
from epd_operator.controller.autoscaling.sizing import Need, needs
from epd_operator.controller.observe.routers import DemandReport

HEADROOM_A_SECOND = 0.0004
MOST_HEADROOM = 0.3
"""Of a need, for the time that a pod takes to start."""
MOSTLY_ON_TIME = 0.05
MOST_CORRECTION = 3.0
CORRECTION_FADES_IN = 3600.0
_ALL_BUT_MISSED = 0.9


class TargetNeeds:
    """Keeps the forecast, the speeds and the correction of one cluster."""

    def __init__(self) -> None:
        self._forecast, self._timings = Forecast(), MeanTimings()
        self._correction, self._corrected_at, self._enough_since = 1.0, 0.0, math.inf

    def pods(
        self, spec: Spec, pools: Mapping[Role, PoolState], demand: DemandReport, now: float
    ) -> dict[Role, tuple[float, str]] | None:
        """Return the pods that each pool needs for `spec.slo` and why, or None if the routers have learned no speed."""
        if not demand.taken:
            return {}
        self._forecast.add(demand.taken, demand.workload)
        if demand.timings:
            self._timings.add(demand.taken, demand.timings)
        startup = max(pool.startup for pool in pools.values())
        if not (rates := self._forecast.after(startup)):
            return {}
        if not (timings := self._timings.mean):
            return None
        ranks = {role: pool.parallelism.data for role, pool in spec.pools.items()}
        most = {role: _most_pods(spec, role, pools) for role in spec.pools}
        factor = (1 + min(MOST_HEADROOM, HEADROOM_A_SECOND * startup)) * self._correction
        found = needs(rates, timings, spec, {role: ranks[role] * count / factor for role, count in most.items()})
        pods = {role: factor * need.engines / ranks[role] for role, need in found.items()}
        sized = [role for role in pools if spec.scales_to_slo(role)]
        has_enough = all(pools[role].ready >= min(pods[role], most[role]) for role in sized)
        self._correct(now, could_be_short=has_enough and any(pools[role].ready < most[role] for role in sized))
        reasons = {role: self._reason(need, rates.requests, pods[role]) for role, need in found.items()}
        if (step := timings.speeds["decode"].step) > _ALL_BUT_MISSED * 1000 * (spec.slo.tpot or math.inf):
            reasons["decode"] += f"; slo.tpot is out of reach, as one step takes {step:.0f}ms"
        return {role: (pods[role], reasons[role]) for role in found}

    def _reason(self, need: Need, requests: float, pods: float) -> str:
        late = f", {self._correction:.1f} times the estimate as requests were late" if self._correction > 1.05 else ""
        return (
            f"{requests:.1f} requests a second keep {need.busy:.1f} engines busy, "
            f"and need {pods:.1f} pods with room for {need.spare_for} and for a pod's start{late}"
        )

    def _correct(self, now: float, *, could_be_short: bool) -> None:
        """Raise the factor for all needs once a minute, while requests are late on pods that should be enough."""
        self._correction = 1 + (self._correction - 1) * math.exp(min(0, self._corrected_at - now) / CORRECTION_FADES_IN)
        self._corrected_at, rates = now, self._forecast.recent()
        self._enough_since = min(now, self._enough_since) if could_be_short else math.inf
        if now >= self._enough_since + 2 * RECENT and rates.late > max(MOSTLY_ON_TIME * rates.requests, 3 / RECENT):
            share = rates.late / max(2 * rates.late, rates.requests)
            self._correction, self._enough_since = min(MOST_CORRECTION, self._correction / (1 - share)), now


def _most_pods(spec: Spec, role: Role, pools: Mapping[Role, PoolState]) -> int:
    if (policy := spec.pools[role].autoscaling) and (spec.scales_to_slo(role) or role not in pools):
        return policy.max_replicas
    return pools[role].replicas if role in pools else spec.pools[role].replicas or 1
