"""This module says what is wrong with a pod, in words that stay the same for as long as the fault does.

It quotes no container's output, since a log may hold anything.
"""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from epd_operator.controller.conditions import Fault
from epd_operator.kube.objects import condition_of, name_of
from epd_operator.kube.pods import is_finished, is_ready
from epd_operator.render import Object

_NO_IMAGE = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError"}
_NO_CONTAINER = {"CreateContainerConfigError", "CreateContainerError"}
_KILLED = 137
_SET_UP_WITHIN = timedelta(seconds=90)
"""Only the pod's Events would say that a volume, or its Secret, is missing."""


def first_fault(pods: Iterable[Object], now: datetime, *, room_is_coming: bool) -> Fault | None:
    """Return the first pod's fault. `room_is_coming` excuses a pod that waits for a stopping pod's place."""
    for pod in sorted(pods, key=name_of):
        if is_ready(pod) or is_finished(pod):
            continue
        if (fault := _fault(pod, now)) and not (room_is_coming and fault.reason == "Unschedulable"):
            return Fault(fault.reason, f"pod {name_of(pod)} {fault.message}")
    return None


def _fault(pod: Object, now: datetime) -> Fault | None:
    status = pod.get("status", {})
    containers = (each for field in ("initContainerStatuses", "containerStatuses") for each in status.get(field) or [])
    where = f"--namespace={pod['metadata'].get('namespace')} {name_of(pod)}"
    if fault := next(filter(None, (_in_container(container, where) for container in containers)), None):
        return fault
    if (scheduling := condition_of(pod, "PodScheduled")).get("reason") == "Unschedulable":
        why = re.sub(r"\s*(no new claims to deallocate,)?\s*preemption:.*", "", scheduling.get("message", ""))
        return Fault("Unschedulable", f"is unschedulable: {why.rstrip('.')}")
    sandbox = condition_of(pod, "PodReadyToStartContainers")
    if (
        sandbox.get("status") == "False"
        and now > datetime.fromisoformat(sandbox["lastTransitionTime"]) + _SET_UP_WITHIN
    ):
        return Fault("ContainerRefused", f"still lacks a volume or its network; see kubectl describe pod {where}")
    return None


def _in_container(container: Object, where: str) -> Fault | None:
    name, state = container["name"], container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _NO_IMAGE:
        why = re.sub(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?', "", waiting.get("message", ""))
        return Fault("ImagePullFailed", f"cannot pull the image {container.get('image')}{f': {why}' if why else ''}")
    if waiting.get("reason") in _NO_CONTAINER:
        return Fault("ContainerRefused", f"cannot start {name}: {waiting.get('message')}")
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if container.get("ready") or not ended or not (ended.get("exitCode") or container.get("restartCount")):
        return None
    if ended.get("reason") == "OOMKilled":
        return Fault("OutOfMemory", f"ran out of memory in {name} (OOMKilled); raise its memory limit")
    probe = ", as when a probe kills it after startupTimeout" if ended.get("exitCode") == _KILLED else ""
    ending = f"{name} exited with status {ended.get('exitCode')}{probe}"
    return Fault("CrashLoop", f"is in a crash loop: {ending}; see kubectl logs --previous {where} -c {name}")
