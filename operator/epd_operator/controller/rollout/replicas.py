"""How many pods a pool is given in this pass, which is not always what the spec asks for. Pure."""

from epd_operator.controller.observe.workloads import Workload
from epd_operator.render import Object
from epd_operator.render.workload_kinds import most_down, template_of


def with_replicas(wanted: Object, replicas: int) -> Object:
    return wanted | {"spec": wanted["spec"] | {"replicas": replicas}}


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
