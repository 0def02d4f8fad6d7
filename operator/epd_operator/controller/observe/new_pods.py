"""This module judges the pods of a workload's latest template: whether they stay ready, and whether any restarted."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

import msgspec

from epd_operator.controller.conditions import Fault
from epd_operator.controller.observe.revision import STAMP_ANNOTATION
from epd_operator.kube.objects import annotations_of, condition_of, is_terminating, name_of, role_of
from epd_operator.kube.pods import is_finished, is_ready
from epd_operator.render import Object
from epd_operator.render.workload_kinds import GROUP_INDEX_LABEL, GROUPS, pace_of

HELD = "RolloutHeld"

LEADERS_ANNOTATION = "epd.dev/new-leaders"
"""On a LeaderWorkerSet that rolls: the UID with which each new group's leader was first ready.

A group is made anew when one of its containers restarts, so another UID is all that shows a restart.
"""


@dataclass(frozen=True)
class NewPods:
    """This is a view of the pods that a rollout has made so far."""

    live: Object
    pods: Sequence[Object]
    stamp: str
    """This is the stamp of the latest template."""

    min_ready: float
    now: datetime

    @property
    def has_old_pods(self) -> bool:
        return any(not is_finished(pod) and not self._is_new(pod) for pod in self.pods)

    @cached_property
    def leaders(self) -> dict[int, Object]:
        """Return the leader of each new group, by the group's index."""
        return {
            int(index): pod
            for pod in self._new_pods
            if role_of(pod) == role_of(self.live) and (index := pod["metadata"]["labels"].get(GROUP_INDEX_LABEL))
        }

    @property
    def steady_groups(self) -> set[int]:
        """Return the new groups that have been ready for minReady. A leader is ready only with all its followers."""
        return {index for index, pod in self.leaders.items() if self._is_steady(pod)}

    @property
    def steady(self) -> int:
        """Count the new pods, or groups, that have been ready for minReady."""
        return sum(role_of(pod) == role_of(self.live) and self._is_steady(pod) for pod in self._new_pods)

    @cached_property
    def first_leaders(self) -> dict[int, str]:
        """Return what LEADERS_ANNOTATION is to say. A group that has been scaled away is forgotten."""
        try:
            noted = msgspec.json.decode(annotations_of(self.live).get(LEADERS_ANNOTATION, ""), type=dict[int, str])
        except msgspec.DecodeError:
            noted = {}
        replicas = self.live["spec"].get("replicas", 1)
        most = replicas + min(replicas, pace_of(self.live).get("maxSurge", 0))
        kept = {index: uid for index, uid in noted.items() if index < most}
        return {index: pod["metadata"]["uid"] for index, pod in self.leaders.items() if is_ready(pod)} | kept

    @property
    def restart(self) -> Fault | None:
        """Return a fault that names a new pod which has restarted, and says how the rollout can go on."""
        where = f"--namespace={self.live['metadata'].get('namespace')}"
        if self.live["kind"] == GROUPS:
            uids = self.first_leaders
            pods = [pod for index, pod in self.leaders.items() if uids.get(index) not in (None, pod["metadata"]["uid"])]
        else:
            pods = list(filter(_has_restarted, self._new_pods))
        if not pods:
            return None
        name = min(map(name_of, pods))
        if self.live["kind"] == GROUPS:
            retry = f"annotate {where} leaderworkerset {name_of(self.live)} {LEADERS_ANNOTATION}-"
        else:
            retry = f"delete pod {where} {name}"
        cure = f"revert or correct the spec, or try again with kubectl {retry}"
        return Fault(HELD, f"the rollout is held, because the new pod {name} has restarted; {cure}")

    @property
    def _new_pods(self) -> list[Object]:
        return [pod for pod in self.pods if self._is_new(pod) and not is_terminating(pod)]

    def _is_steady(self, pod: Object) -> bool:
        latest = self.now - timedelta(seconds=self.min_ready)
        return is_ready(pod) and datetime.fromisoformat(condition_of(pod, "Ready")["lastTransitionTime"]) <= latest

    def _is_new(self, pod: Object) -> bool:
        return annotations_of(pod).get(STAMP_ANNOTATION) == self.stamp


def _has_restarted(pod: Object) -> bool:
    """Return whether the pod has restarted, or was evicted by the kubelet, which replaces it instead."""
    status = pod.get("status", {})
    restarts = (container["restartCount"] for container in status.get("containerStatuses") or [])
    return status.get("reason") == "Evicted" or any(restarts)
