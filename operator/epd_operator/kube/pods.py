"""Reads a pod's state from its object, without any I/O."""

from datetime import datetime

from epd_connector.contracts.labels import PROTOCOL_LABEL, key_id_in
from epd_connector.contracts.router_api import ASLEEP_ANNOTATION, DRAINING
from epd_operator.kube.objects import annotations_of, condition_of, is_terminating
from epd_operator.plan.ports import HTTP_PORT
from epd_operator.render import Object


def is_ready(pod: Object) -> bool:
    return not is_terminating(pod) and condition_of(pod, "Ready").get("status") == "True"


def is_finished(pod: Object) -> bool:
    """Return whether the pod is terminating or has ended. An evicted pod stays until someone deletes it."""
    return is_terminating(pod) or pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_draining(pod: Object, now: datetime) -> bool:
    """Return whether the pod is within its grace period. On a lost node, a pod stays long after that."""
    return is_terminating(pod) and now < datetime.fromisoformat(pod["metadata"]["deletionTimestamp"])


def url_of(pod: Object) -> str | None:
    """Return the base URL of the pod, or None unless it runs."""
    status = pod.get("status", {})
    if status.get("phase") != "Running" or not (address := status.get("podIP")):
        return None
    return f"http://{f'[{address}]' if ':' in address else address}:{HTTP_PORT}"


def key_id_of(pod: Object) -> str:
    return key_id_in(annotations_of(pod))


def protocol_of(pod: Object) -> int:
    """Return the protocol number of a pod or a pod template. Those of the first release have no label."""
    label = pod.get("metadata", {}).get("labels", {}).get(PROTOCOL_LABEL, "")
    return int(label) if label.isdecimal() else 1


def incarnation_of(pod: Object) -> tuple[str, int]:
    """Return a value that changes whenever the pod is replaced or one of its containers restarts."""
    return pod["metadata"]["uid"], sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))


def sleep_level_of(pod: Object) -> int:
    """Return the sleep level that the pod's annotation names, or 0 if it has none."""
    mark = annotations_of(pod).get(ASLEEP_ANNOTATION)
    return 0 if mark is None else 1 if mark.removeprefix(DRAINING) == "1" else 2
