"""The two kinds that run a pool's pods, behind the same few questions. Pure.

A *template* is a Deployment's pod template, or a LeaderWorkerSet's template for a whole group.
"""

from epd_operator.render.templating import Object

GROUPS = "LeaderWorkerSet"
WORKLOAD_KINDS = ("Deployment", GROUPS)

_TEMPLATE = {"Deployment": "template", GROUPS: "leaderWorkerTemplate"}
_PACE = {"Deployment": ("strategy", "rollingUpdate"), GROUPS: ("rolloutStrategy", "rollingUpdateConfiguration")}


def workload_in(objects: list[Object]) -> Object:
    return next(each for each in objects if each["kind"] in WORKLOAD_KINDS)


def template_of(workload: Object) -> Object:
    template: Object = workload["spec"][_TEMPLATE[workload["kind"]]]
    return template


def with_template(workload: Object, template: Object) -> Object:
    # A Deployment that someone has paused would hold up every later pool, with no deadline.
    unpaused = {} if workload["kind"] == GROUPS else {"paused": False}
    return workload | {"spec": workload["spec"] | {_TEMPLATE[workload["kind"]]: template} | unpaused}


def kind_for(template: Object) -> str:
    return GROUPS if "workerTemplate" in template else "Deployment"


def first_pod(template: Object) -> Object:
    """The template of the pods that answer requests."""
    pod: Object = template.get("leaderTemplate") or template.get("workerTemplate") or template
    return pod


def most_down(workload: Object) -> int:
    outer, inner = _PACE[workload["kind"]]
    return int(workload["spec"][outer][inner]["maxUnavailable"])


def with_pace(workload: Object, pace: Object) -> Object:
    outer, inner = _PACE[workload["kind"]]
    return workload | {"spec": workload["spec"] | {outer: workload["spec"][outer] | {inner: pace}}}
