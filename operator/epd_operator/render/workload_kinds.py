"""This module reads and changes a Deployment and a LeaderWorkerSet through the same few functions.

A *template* is a Deployment's pod template, or a LeaderWorkerSet's template for a whole group.
"""

from epd_operator.render.templating import Object

GROUPS = "LeaderWorkerSet"
WORKLOAD_KINDS = ("Deployment", GROUPS)
GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"

_TEMPLATE = {"Deployment": "template", GROUPS: "leaderWorkerTemplate"}
_STRATEGY = {
    "Deployment": ("strategy", "rollingUpdate"),
    GROUPS: ("rolloutStrategy", "rollingUpdateConfiguration"),
}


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
    """Return the template of the pods that serve requests."""
    pod: Object = template.get("leaderTemplate") or template.get("workerTemplate") or template
    return pod


def with_pod_annotations(template: Object, annotations: dict[str, str]) -> Object:
    """Return the template with the annotations on the pods that serve requests, and on their followers."""
    if kind_for(template) == GROUPS:
        pods = template.keys() & {"leaderTemplate", "workerTemplate"}
        return template | {pod: with_pod_annotations(template[pod], annotations) for pod in pods}
    metadata = template.get("metadata", {})
    return template | {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | annotations}}


def rolling_update_of(workload: Object) -> Object:
    outer, inner = _STRATEGY[workload["kind"]]
    update: Object = workload["spec"].get(outer, {}).get(inner, {})
    return update


def most_down(workload: Object) -> int:
    return int(rolling_update_of(workload)["maxUnavailable"])


def with_rolling_update(workload: Object, update: Object) -> Object:
    outer, inner = _STRATEGY[workload["kind"]]
    return workload | {"spec": workload["spec"] | {outer: workload["spec"][outer] | {inner: update}}}
