"""Reads and sets the fields that objects of every kind have, without any I/O."""

from datetime import datetime

from epd_connector.contracts.labels import ROLE_LABEL
from epd_operator.render import Object
from epd_operator.render.workload_kinds import WORKLOAD_KINDS

Address = tuple[str, str]
"""An object in a namespace is addressed by its kind and its name."""


def name_of(live: Object) -> str:
    return str(live["metadata"]["name"])


def address_of(child: Object) -> Address:
    return child["kind"], child["metadata"]["name"]


def role_of(child: Object) -> str:
    """Return the role that the object serves. A workload's comes from its name, which cannot be edited."""
    if child["kind"] in WORKLOAD_KINDS:
        return str(child["metadata"]["name"].rpartition("-")[2])
    return str(child["metadata"].get("labels", {}).get(ROLE_LABEL, ""))


def annotations_of(live: Object) -> dict[str, str]:
    annotations: dict[str, str] = live["metadata"].get("annotations", {})
    return annotations


def condition_of(live: Object, kind: str) -> Object:
    """Return the condition of that type, or an empty dictionary."""
    return next((each for each in live.get("status", {}).get("conditions") or [] if each["type"] == kind), {})


def is_terminating(live: Object) -> bool:
    return "deletionTimestamp" in live["metadata"]


def with_metadata(body: Object, **fields: object) -> Object:
    return {**body, "metadata": {**body["metadata"], **fields}}


def reference_to(live: Object) -> Object:
    """Return the start of a patch that can reach only this very object, and not a later one of the same name."""
    metadata = {field: live["metadata"][field] for field in ("name", "namespace", "uid")}
    return {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata}


def timestamp(now: datetime) -> str:
    return now.strftime("%Y-%m-%dT%H:%M:%SZ")
