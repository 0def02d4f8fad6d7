"""This module finds the spec that a cluster runs: the latest if that is valid, and otherwise the last that was.

That spec is kept in the status, which outlives every child, and which those who may edit a child cannot write. Where
the status lacks it, as the first release's does, it is rebuilt from the children: the newest revision is right about
the pods, and a later edit that restarted no pod shows only in the children themselves.
"""

from collections.abc import Collection, Mapping

import msgspec

from epd_operator.api.status import LastValid
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.strategy import is_suspended
from epd_operator.kube.objects import condition_of, role_of, sleep_level_of
from epd_operator.render import Object
from epd_operator.render.names import MANAGER
from epd_operator.render.workload_kinds import WORKLOAD_KINDS, rolling_update_of
from epd_operator.validation.validate import validate_stored


def last_valid(
    live: Object, owned: Collection[Object], pods: Collection[Object], *, is_valid: bool
) -> LastValid | None:
    """Return the spec to run, or None if the cluster has never had a valid one."""
    generation, said = live["metadata"]["generation"], condition_of(live, "Valid")
    # A spec that an earlier release accepted is running, whatever checks have been added since.
    if is_valid or (said.get("status"), said.get("observedGeneration")) == ("True", generation):
        return LastValid(generation=generation, spec=_as_json(live["spec"]))
    if kept := live.get("status", {}).get("lastValid"):
        return LastValid.model_validate(kept)
    spec = _spec_from_children(live, owned, pods)
    return LastValid(spec=_as_json(spec)) if spec else None


def resource_of(valid: LastValid, live: Object) -> Object:
    return live | {"spec": msgspec.json.decode(valid.spec)}


def _as_json(spec: Object) -> str:
    return msgspec.json.encode(spec, order="sorted").decode()


def _spec_from_children(live: Object, owned: Collection[Object], pods: Collection[Object]) -> Object | None:
    """Return a spec that leaves the children as they are, or None if none has a revision."""
    workloads = {role_of(each): Workload(each) for each in owned if each["kind"] in WORKLOAD_KINDS}
    revisions = [each.revision for each in workloads.values() if each.revision]
    if not revisions:
        return None
    spec, latest = dict(max(revisions, key=lambda revision: revision.since).spec), live["spec"]
    policies = {role_of(each): each["spec"].get("ingress", []) for each in owned if each["kind"] == "NetworkPolicy"}
    spec["security"] = _section(spec, "security") | {"networkPolicy": _network_policy(policies, spec, latest)}
    spec["state"] = _state(workloads.values(), pods, latest)
    for role, workload in workloads.items():
        if role in spec or role == "router":
            spec[role] = _sized(role, _section(spec, role), workload, _section(latest, role))
    # No child shows a pool's autoscaling, so that of the latest spec is taken unless it is at fault.
    for role in workloads.keys() & spec.keys():
        if policy := _section(latest, role).get("autoscaling"):
            scaled = spec | {role: _without(spec[role], "replicas") | {"autoscaling": policy}}
            spec = scaled if _errors(live, scaled) <= _errors(live, spec) else spec
    return spec


def _sized(role: str, recorded: Object, workload: Workload, latest: Object) -> Object:
    """Return a role's section with the size that it has, unless the latest spec leaves that to something else."""
    section = _without(recorded, "replicas", "autoscaling")
    if latest.get("replicas") is not None:
        section["replicas"] = workload.replicas
    if role != "router":
        section["rollout"] = _section(recorded, "rollout") | _without(rolling_update_of(workload.live), "partition")
    return section


def _state(workloads: Collection[Workload], pods: Collection[Object], latest: Object) -> str:
    if any(map(is_suspended, workloads)):
        return "Suspended"
    return "Sleeping" if latest.get("state") == "Sleeping" and any(map(sleep_level_of, pods)) else "Running"


def _network_policy(policies: Mapping[str, list[Object]], recorded: Object, latest: Object) -> Object:
    """Return a section that admits whom the policies admit. Without the router's, either spec can limit clients."""
    then, now = (_section(_section(each, "security"), "networkPolicy") for each in (recorded, latest))
    if not policies and now.get("enabled") is False:
        return {"enabled": False}
    to_engines = [policies[role][0] for role in ("decode", "prefill", "encoder") if policies.get(role)]
    scrapers = _peers(to_engines[0])[1:] if to_engines else []  # after the routers
    if not policies.get("router"):
        return {"clientsFrom": now.get("clientsFrom") or then.get("clientsFrom") or [], "metricsFrom": scrapers}
    clients = _peers(policies["router"][0])
    if len(clients) > len(scrapers) > 0 and clients[-len(scrapers) :] == scrapers:  # one rule admitted both
        clients = clients[: -len(scrapers)]
    return {"clientsFrom": clients, "metricsFrom": scrapers}


def _peers(rule: Object) -> list[Object]:
    """Return a rule's peers without the operator, which comes last and never alone."""
    peers: list[Object] = rule.get("from", [])
    is_operator = peers[1:] and peers[-1].get("podSelector") == {"matchLabels": {"app.kubernetes.io/name": MANAGER}}
    return peers[:-1] if is_operator else peers


def _errors(live: Object, spec: Object) -> set[str]:
    return set(map(str, validate_stored(live | {"spec": spec}).errors))


def _section(parent: Object, name: str) -> Object:
    return parent.get(name) or {}


def _without(section: Object, *names: str) -> Object:
    return {name: value for name, value in section.items() if name not in names}
