"""How many pods a pool is given in this pass, which is not always what the spec asks for. Pure."""

from epd_operator.controller.children.field_managers import gives_up_replicas
from epd_operator.controller.children.ownership import with_metadata
from epd_operator.controller.observe.workloads import Workload
from epd_operator.render import Object
from epd_operator.render.workload_kinds import most_down, template_of

_RESUME = "epd.dev/resume-replicas"
"""On a suspended pool's workload. Whoever scaled the pool may not do so again: an HPA leaves one at zero alone."""


def with_replicas(wanted: Object, replicas: int) -> Object:
    return wanted | {"spec": wanted["spec"] | {"replicas": replicas}}


def suspended(wanted: Object, workload: Workload | None) -> Object:
    count = (workload.replicas or _before_suspension(workload)) if workload else None
    return with_metadata(wanted, annotations=wanted["metadata"].get("annotations", {}) | {_RESUME: str(count or 1)})


def resumed(wanted: Object, workload: Workload) -> Object:
    """Brings back a pool that the operator took to zero. The next pass leaves the count to others again."""
    count = _before_suspension(workload) or int(not workload.replicas and gives_up_replicas(wanted, workload.live))
    return with_replicas(wanted, count) if count and "replicas" not in wanted["spec"] else wanted


def paced(wanted: Object, workload: Workload, *, is_its_turn: bool, may_grow: bool) -> Object:
    if not (replicas := wanted["spec"].get("replicas")):
        return wanted
    if replicas > workload.replicas > 0:
        return wanted if may_grow else with_replicas(wanted, workload.replicas)
    is_on_trial = is_its_turn or (workload.is_replacing_pods and not workload.is_proven)
    if is_on_trial and workload.ready and workload.growth_to(template_of(wanted)) <= 0:
        # With no more replicas than may be down, a Deployment drops its last good pod and keeps the one that fails.
        return with_replicas(wanted, max(replicas, min(workload.replicas, most_down(wanted) + 1)))
    return wanted


def _before_suspension(workload: Workload) -> int | None:
    text = workload.live["metadata"].get("annotations", {}).get(_RESUME, "")
    return int(text) if text.isdecimal() else None
