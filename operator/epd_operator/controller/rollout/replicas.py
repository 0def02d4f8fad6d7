"""This module says how many pods a workload is given now, which is not always what the spec asks for. It is pure.

A rollout can hold a change of size back, and `state: Suspended` takes each pool to zero and later back to its size.
"""

from collections.abc import Iterable

from epd_operator.controller.apply.ownership import gives_up_replicas
from epd_operator.controller.conditions import Condition
from epd_operator.controller.observe.workloads import Workload
from epd_operator.kube.objects import annotations_of, name_of, with_metadata
from epd_operator.render import Object
from epd_operator.render.workload_kinds import most_down, template_of

_RESUME = "epd.dev/resume-replicas"
"""It keeps a suspended pool's size. Whoever scaled the pool may not do so again: an HPA leaves one at zero alone."""


def with_replicas(wanted: Object, replicas: int) -> Object:
    return wanted | {"spec": wanted["spec"] | {"replicas": replicas}}


def paced(wanted: Object, workload: Workload, *, is_its_turn: bool, may_grow: bool) -> Object:
    """Return `wanted` without a change of size that the rollout cannot afford yet."""
    if not (replicas := wanted["spec"].get("replicas")):
        return wanted
    if replicas > workload.replicas > 0:
        return wanted if may_grow else with_replicas(wanted, workload.replicas)
    is_unproven = is_its_turn or (workload.is_replacing_pods and not workload.is_proven)
    if is_unproven and workload.ready and workload.growth_to(template_of(wanted)) <= 0:
        # With no more replicas than may be down, a Deployment drops its last good pod and keeps the one that fails.
        return with_replicas(wanted, max(replicas, min(workload.replicas, most_down(wanted) + 1)))
    return wanted


def suspended(wanted: Object, workload: Workload | None) -> Object:
    """Return `wanted` with a note of the size that it is to come back at."""
    count = (workload.replicas or _before_suspension(workload)) if workload else None
    return with_metadata(wanted, annotations=annotations_of(wanted) | {_RESUME: str(count or 1)})


def resumed(wanted: Object, workload: Workload) -> Object:
    """Bring back a pool that the operator took to zero. The next reconcile leaves the count to others again."""
    count = _before_suspension(workload) or int(not workload.replicas and gives_up_replicas(wanted, workload.live))
    return with_replicas(wanted, count) if count and "replicas" not in wanted["spec"] else wanted


def is_suspended(workload: Workload) -> bool:
    return _before_suspension(workload) is not None


def suspension(pods: Iterable[Object]) -> Condition:
    """Return how far a suspension has come."""
    if running := sorted(name_of(pod) for pod in pods if pod.get("status", {}).get("phase") == "Running"):
        return Condition(False, "Suspending", f"Still running: {', '.join(running)}")
    return Condition(True, "Suspended", "No pod runs. Volumes and keys are kept.")


def _before_suspension(workload: Workload) -> int | None:
    text = annotations_of(workload.live).get(_RESUME, "")
    return int(text) if text.isdecimal() else None
