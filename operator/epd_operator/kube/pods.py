"""What a pod's object says of it. Pure."""

from datetime import datetime

from epd_connector.contracts.labels import KEY_ID_ANNOTATION
from epd_connector.contracts.router_api import ASLEEP_ANNOTATION, DRAINING
from epd_operator.kube.objects import annotations_of, condition_of, is_terminating
from epd_operator.plan.ports import HTTP_PORT
from epd_operator.render import Object


def is_ready(pod: Object) -> bool:
    return not is_terminating(pod) and condition_of(pod, "Ready").get("status") == "True"


def is_finished(pod: Object) -> bool:
    """An evicted pod stays until someone deletes it."""
    return is_terminating(pod) or pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_draining(pod: Object, now: datetime) -> bool:
    """The timestamp is the end of its grace period. On a node that is lost, a pod stays long after that."""
    return is_terminating(pod) and now < datetime.fromisoformat(pod["metadata"]["deletionTimestamp"])


def url_of(pod: Object) -> str | None:
    status = pod.get("status", {})
    if status.get("phase") != "Running" or not (address := status.get("podIP")):
        return None
    return f"http://{f'[{address}]' if ':' in address else address}:{HTTP_PORT}"


def key_id_of(pod: Object) -> str:
    return annotations_of(pod).get(KEY_ID_ANNOTATION, "")


def incarnation_of(pod: Object) -> tuple[str, int]:
    """Changes with every restart."""
    return pod["metadata"]["uid"], sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))


def sleep_level_of(pod: Object) -> int:
    """Zero if it is not marked."""
    mark = annotations_of(pod).get(ASLEEP_ANNOTATION)
    return 0 if mark is None else 1 if mark.removeprefix(DRAINING) == "1" else 2
