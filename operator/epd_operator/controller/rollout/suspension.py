"""Takes a pool to zero for `state: Suspended`, and brings it back at the size that it had. Pure."""

from collections.abc import Iterable

from epd_operator.controller.apply.field_managers import gives_up_replicas
from epd_operator.controller.conditions import Condition
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.replicas import with_replicas
from epd_operator.kube.objects import annotations_of, name_of, with_metadata
from epd_operator.render import Object

_RESUME = "epd.dev/resume-replicas"
"""On a suspended pool's workload. Whoever scaled the pool may not do so again: an HPA leaves one at zero alone."""


def suspended(wanted: Object, workload: Workload | None) -> Object:
    count = (workload.replicas or _before_suspension(workload)) if workload else None
    return with_metadata(wanted, annotations=annotations_of(wanted) | {_RESUME: str(count or 1)})


def resumed(wanted: Object, workload: Workload) -> Object:
    """Brings back a pool that the operator took to zero. The next pass leaves the count to others again."""
    count = _before_suspension(workload) or int(not workload.replicas and gives_up_replicas(wanted, workload.live))
    return with_replicas(wanted, count) if count and "replicas" not in wanted["spec"] else wanted


def is_suspended(workload: Workload) -> bool:
    return _before_suspension(workload) is not None


def suspension(pods: Iterable[Object]) -> Condition:
    """How far it has come."""
    if running := sorted(name_of(pod) for pod in pods if pod.get("status", {}).get("phase") == "Running"):
        return Condition(False, "Suspending", f"Still running: {', '.join(running)}")
    return Condition(True, "Suspended", "No pod runs. Volumes and keys are kept.")


def _before_suspension(workload: Workload) -> int | None:
    text = annotations_of(workload.live).get(_RESUME, "")
    return int(text) if text.isdecimal() else None
