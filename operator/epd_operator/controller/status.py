"""Works out a cluster's status from what was seen. Pure."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from epd_operator.render import Names, Object
from epd_operator.spec import Problem, Review
from epd_operator.spec.cluster import topology
from epd_operator.spec.status import Condition, Pods, Status

_MAX_MESSAGE = 8000


class Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str


def validity(review: Review) -> Verdict:
    if review.errors:
        return Verdict(False, "InvalidSpec", _lines(review.errors))
    if review.warnings:
        return Verdict(True, "ValidWithWarnings", _lines(review.warnings))
    return Verdict(True, "Valid", "The spec passed every check.")


def readiness(deployments: Mapping[str, Object]) -> Verdict:
    waits = [f"{role}: {wait}" for role, deployment in deployments.items() if (wait := _waiting_for(deployment))]
    if waits:
        return Verdict(False, "PodsNotReady", "; ".join(waits))
    return Verdict(True, "PodsReady", "Every pool and the router are rolled out and ready.")


def build_status(
    cluster: Object, verdicts: Mapping[str, Verdict], deployments: Mapping[str, Object], now: datetime
) -> Object:
    """`deployments` are the cluster's own, by role. Nothing in the result moves unless something has changed."""
    metadata = cluster["metadata"]
    pods = {role: _pods(deployment) for role, deployment in deployments.items()}
    pools = {role: counts for role, counts in pods.items() if role != "router"}
    summary = " ".join(f"{role[0].upper()}:{counts.ready_replicas}/{counts.replicas}" for role, counts in pods.items())
    status = Status(
        observed_generation=metadata["generation"],
        conditions=[_condition(cluster, name, verdict, now) for name, verdict in verdicts.items()],
        topology=topology(pools) if pools else None,
        pools=pools or None,
        router=pods.get("router"),
        pods=summary or None,
        endpoint=Names(metadata["name"], metadata["namespace"]).endpoint if "router" in pods else None,
    )
    return status.model_dump(by_alias=True, exclude_none=True)


def _lines(problems: Sequence[Problem]) -> str:
    return "\n".join(map(str, problems))


def _condition(cluster: Object, name: str, verdict: Verdict, now: datetime) -> Condition:
    earlier = cluster.get("status", {}).get("conditions", [])
    since = [old["lastTransitionTime"] for old in earlier if (old["type"], old["status"]) == (name, str(verdict.holds))]
    return Condition(
        type=name,
        status="True" if verdict.holds else "False",
        reason=verdict.reason,
        message=verdict.message[:_MAX_MESSAGE],
        observed_generation=cluster["metadata"]["generation"],
        last_transition_time=since[0] if since else now.strftime("%Y-%m-%dT%H:%M:%SZ"),
    )


def _pods(deployment: Object) -> Pods:
    seen = deployment.get("status", {})
    return Pods(
        replicas=deployment["spec"]["replicas"],
        ready_replicas=seen.get("readyReplicas", 0),
        updated_replicas=seen.get("updatedReplicas", 0),
    )


def _waiting_for(deployment: Object) -> str | None:
    seen, pods = deployment.get("status", {}), _pods(deployment)
    if "deletionTimestamp" in deployment["metadata"]:
        return "its Deployment is being deleted"
    if seen.get("observedGeneration", 0) < deployment["metadata"]["generation"]:
        return "the rollout has not begun"
    if pods.replicas == 0:
        return "scaled to zero"
    for condition in seen.get("conditions", []):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            return f"cannot make pods: {condition.get('message')}"
    if pods.updated_replicas < max(pods.replicas, seen.get("replicas", 0)):
        return f"rolling out, {pods.updated_replicas} of {pods.replicas} pods updated"
    if pods.ready_replicas < pods.replicas:
        return f"{pods.ready_replicas} of {pods.replicas} pods ready"
    return None
