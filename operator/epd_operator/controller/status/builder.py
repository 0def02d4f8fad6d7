"""This module puts a cluster's status together. Nothing in the result changes unless the cluster has."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal

from epd_operator.api.cluster import topology
from epd_operator.api.status import Condition as StatusCondition
from epd_operator.api.status import Connectors, LastValid, Pods, Status
from epd_operator.controller.conditions import Condition
from epd_operator.controller.observe.workloads import Workload
from epd_operator.kube.objects import timestamp
from epd_operator.render import Names, Object

_MAX_MESSAGE = 8000
_STATES: dict[bool | None, Literal["True", "False", "Unknown"]] = {True: "True", False: "False", None: "Unknown"}


def build_status(
    cluster: Object,
    found: Mapping[str, Condition],
    workloads: Mapping[str, Workload],
    now: datetime,
    *,
    acted_on: int,
    waiting: Collection[str] = (),
    commits: dict[str, str] | None = None,
    default_image: str = "",
    last_valid: LastValid | None = None,
) -> Object:
    """Return the status. `acted_on` is a generation of the spec, and `waiting` the roles that lack it yet."""
    metadata = cluster["metadata"]
    pods = {role: _pods(each, role in waiting, default_image) for role, each in workloads.items()}
    pools = {role: counts for role, counts in pods.items() if role != "router"}
    summary = " ".join(f"{role[0].upper()}:{counts.ready_replicas}/{counts.replicas}" for role, counts in pods.items())
    connectors = {
        cache: revision.connector(cache)
        for role, cache in (("encoder", "encoderCache"), ("prefill", "kvCache"))
        if role in workloads and (revision := workloads[role].revision)
    }
    status = Status(
        observed_generation=acted_on,
        conditions=[_condition(cluster, name, condition, now) for name, condition in found.items()],
        topology=topology(pools) if pools else None,
        connectors=Connectors.model_validate(connectors) if connectors else None,
        commits=commits or None,
        pools=pools or None,
        router=pods.get("router"),
        pods=summary or None,
        endpoint=Names(metadata["name"], metadata["namespace"]).endpoint if "router" in pods else None,
        last_valid=last_valid,
    )
    return status.model_dump(by_alias=True, exclude_none=True)


def differs(status: Object, earlier: Object) -> bool:
    """Return whether two statuses differ in more than the order of their conditions."""
    return _in_any_order(status) != _in_any_order(earlier)


def _in_any_order(status: Object) -> Object:
    return status | {"conditions": {each["type"]: each for each in status.get("conditions", [])}}


def _condition(cluster: Object, name: str, condition: Condition, now: datetime) -> StatusCondition:
    state = _STATES[condition.holds]
    earlier = cluster.get("status", {}).get("conditions", [])
    since = [old["lastTransitionTime"] for old in earlier if (old["type"], old["status"]) == (name, state)]
    return StatusCondition(
        type=name,
        status=state,
        reason=condition.reason,
        message=condition.message[:_MAX_MESSAGE],
        observed_generation=cluster["metadata"]["generation"],
        last_transition_time=since[0] if since else timestamp(now),
    )


def _pods(workload: Workload, is_waiting: bool, default_image: str) -> Pods:
    revision = workload.revision
    is_older = revision and not revision.spec.get("runtimeImage") and revision.default_image != default_image
    return Pods(
        replicas=workload.replicas,
        ready_replicas=workload.ready,
        updated_replicas=0 if is_waiting else workload.updated,
        revision=revision.number if revision else None,
        ready_revision=workload.ready_revision,
        runtime_image=revision.runtime_image if revision else None,
        older_runtime=True if is_older else None,
    )
