"""Who manages which field of a child. Apply restores the operator's own fields, and leaves all others alone."""

from epd_operator.render import Object
from epd_operator.render.names import MANAGER


def gives_up_replicas(child: Object, live: Object) -> bool:
    """Apply resets a field that its only manager leaves out, which would shrink a busy pool to one pod."""
    return "replicas" not in child.get("spec", {}) and "f:replicas" in _ours(live).get("fieldsV1", {}).get("f:spec", {})


def with_edits_adopted(live: Object) -> Object | None:
    """Makes what kubectl has added to the spec the operator's, so that the next apply removes it. None if nothing.

    Scaling and `kubectl rollout restart` are not edits, and another controller would only put its own fields back.
    """
    ours = _ours(live)
    fields, others = ours.get("fieldsV1", {}), []
    for entry in live["metadata"].get("managedFields", []):
        spec = entry.get("fieldsV1", {}).get("f:spec", {})
        added = {name: below for name, below in spec.items() if name != "f:replicas"}
        if added and entry["manager"].startswith("kubectl") and entry["manager"] != "kubectl-rollout":
            fields = _union(fields, {"f:spec": added})
            rest = {name: below for name, below in entry["fieldsV1"].items() if name != "f:spec"}
            entry = entry | {"fieldsV1": rest | ({"f:spec": {"f:replicas": {}}} if "f:replicas" in spec else {})}
        if entry is not ours:
            others.append(entry)
    if not ours or others == [entry for entry in live["metadata"]["managedFields"] if entry is not ours]:
        return None
    return live | {"metadata": live["metadata"] | {"managedFields": [ours | {"fieldsV1": fields}, *others]}}


def _ours(live: Object) -> Object:
    entries = live["metadata"].get("managedFields", [])
    return next((each for each in entries if (each["manager"], each["operation"]) == (MANAGER, "Apply")), {})


def _union(first: Object, second: Object) -> Object:
    return {name: _union(first.get(name, {}), second.get(name, {})) for name in first | second}
