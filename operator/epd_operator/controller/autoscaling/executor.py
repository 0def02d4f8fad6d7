"""Runs the planner for one cluster's pools, and marks the pods that a scale-down should stop."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from epd_operator.api.cluster import Spec
from epd_operator.api.engines import Autoscaling
from epd_operator.controller.apply.writer import Children
from epd_operator.controller.autoscaling.planner import History, decide
from epd_operator.controller.observe.routers import DemandReport
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.recorder import EventRecorder
from epd_operator.kube.objects import is_ready, name_of, role_of, sleep_level_of
from epd_operator.render import Object
from epd_operator.render.workload_kinds import GROUPS

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


class Autoscaler:
    """Keeps the scaling history of one cluster's pools."""

    def __init__(self) -> None:
        self._histories: dict[str, History] = defaultdict(History)
        self._announced: dict[str, int] = {}

    async def replicas(
        self,
        spec: Spec,
        workloads: Mapping[str, Workload],
        demand: DemandReport,
        children: Children,
        events: EventRecorder,
    ) -> dict[str, int]:
        counts: dict[str, int] = {}
        work = _work(spec, demand, children.pods)
        for role, pool in spec.pools.items():
            if not (policy := pool.autoscaling) or spec.state == "Suspended":
                self._histories.pop(role, None)
            elif not (workload := workloads.get(role)):
                counts[role] = max(1, policy.min_replicas)  # even a pool that may rest at zero first proves its spec
            else:
                count = counts[role] = self._decide(role, policy, workload, work, is_awake=spec.state == "Running")
                if count < workload.replicas:
                    await _mark_the_idlest(role, workload, demand, children)
                if count not in (workload.replicas, self._announced.get(role)):
                    in_flight = math.ceil(work.pools.get(role, 0))
                    events.add("Scaled", f"{role} from {workload.replicas} to {count}, with {in_flight} in flight")
                self._announced[role] = count
        return counts

    def _decide(self, role: str, policy: Autoscaling, workload: Workload, work: DemandReport, *, is_awake: bool) -> int:
        # The status must have it too, since a pool at zero could not show it any more.
        is_proven = workload.is_proven and (workload.reported or {}).get("readyRevision") == workload.ready_revision
        count, self._histories[role] = decide(
            policy,
            self._histories[role],
            time.monotonic(),
            replicas=workload.replicas,
            ready=workload.ready,
            work=work.pools.get(role, 0),
            is_complete=work.is_complete and is_proven,  # a lack of work means nothing while it loads a new spec
        )
        # Without a pod, a bad spec would pass through it to the next pool.
        return max(1, count) if is_awake and not is_proven else count


def _work(spec: Spec, demand: DemandReport, pods: Sequence[Object]) -> DemandReport:
    """Return the demand to scale by. A lack of work means nothing while engines sleep or wake."""
    if spec.state != "Running":
        return DemandReport()
    return replace(demand, is_complete=False) if any(sleep_level_of(pod) for pod in pods if is_ready(pod)) else demand


async def _mark_the_idlest(role: str, workload: Workload, demand: DemandReport, children: Children) -> None:
    """Set each pod's deletion cost to its work. A ReplicaSet stops unready pods first, and then the cheapest."""
    ready = [pod for pod in workload.pods if role_of(pod) == role and is_ready(pod)]
    if workload.live["kind"] == GROUPS or len(ready) < 2:
        return
    for pod in ready:
        await children.annotate(pod, _DELETION_COST, str(demand.pods.get(name_of(pod), 0)))
