"""Applies the scaling decision to one cluster's pools."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping

from epd_operator.controller.children.writer import Children, role_of
from epd_operator.controller.events import Events
from epd_operator.controller.observe.demand import Reading
from epd_operator.controller.observe.faults import is_ready
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.scaling.decision import History, decide
from epd_operator.controller.scaling.sleep import level_of
from epd_operator.render.workload_kinds import GROUPS
from epd_operator.spec import Spec

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


class Autoscaler:
    def __init__(self) -> None:
        self._histories: dict[str, History] = defaultdict(History)
        self._announced: dict[str, int] = {}

    async def replicas(
        self, spec: Spec, workloads: Mapping[str, Workload], reading: Reading, children: Children, events: Events
    ) -> dict[str, int]:
        """For each pool that the operator scales."""
        counts: dict[str, int] = {}
        is_awake, is_waking = spec.state == "Running", any(level_of(pod) for pod in children.pods if is_ready(pod))
        for role, pool in spec.pools.items():
            if not (policy := pool.autoscaling) or spec.state == "Suspended":
                self._histories.pop(role, None)
            elif not (workload := workloads.get(role)):
                counts[role] = max(1, policy.min_replicas)  # even a pool that may rest at zero first proves its spec
            else:
                # By the status, since a pool at zero could not show it any more.
                reported = workload.reported or {}
                is_proven = workload.is_proven and reported.get("readyRevision") == workload.ready_revision
                work = reading.pools.get(role, 0) if is_awake else 0
                counts[role], self._histories[role] = decide(
                    *(policy, self._histories[role], time.monotonic()),
                    replicas=workload.replicas,
                    ready=workload.ready,
                    work=work,
                    # That a pool has no work means nothing while it sleeps or loads a new spec.
                    is_whole=reading.is_whole and is_awake and not is_waking and is_proven,
                )
                if is_awake and not is_proven:
                    counts[role] = max(1, counts[role])  # or a bad spec would pass through it to the next pool
                if counts[role] < workload.replicas and workload.live["kind"] != GROUPS:
                    await _mark_the_idlest(role, workload, reading, children)
                if workload.replicas != counts[role] != self._announced.get(role):
                    events.add(
                        "Scaled", f"{role} from {workload.replicas} to {counts[role]}, with {math.ceil(work)} in flight"
                    )
                self._announced[role] = counts[role]
        return counts


async def _mark_the_idlest(role: str, workload: Workload, reading: Reading, children: Children) -> None:
    """A ReplicaSet stops pods that are not ready first, and then the cheapest."""
    ready = [pod for pod in workload.pods if role_of(pod) == role and is_ready(pod)]
    for pod in ready if len(ready) > 1 else ():
        await children.annotate(pod, _DELETION_COST, str(reading.pods.get(pod["metadata"]["name"], 0)))
