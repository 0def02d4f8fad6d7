"""Reads and changes what objects of any kind have. Pure."""

from datetime import datetime

from epd_connector.contracts.labels import ROLE_LABEL
from epd_operator.render import Object
from epd_operator.render.workload_kinds import WORKLOAD_KINDS

Address = tuple[str, str]
"""A kind and a name."""


def name_of(live: Object) -> str:
    return str(live["metadata"]["name"])


def address_of(child: Object) -> Address:
    return child["kind"], child["metadata"]["name"]


def role_of(child: Object) -> str:
    """A workload's labels can be edited, and its name cannot."""
    if child["kind"] in WORKLOAD_KINDS:
        return str(child["metadata"]["name"].rpartition("-")[2])
    return str(child["metadata"].get("labels", {}).get(ROLE_LABEL, ""))


def annotations_of(live: Object) -> dict[str, str]:
    annotations: dict[str, str] = live["metadata"].get("annotations", {})
    return annotations


def condition_of(live: Object, kind: str) -> Object:
    """Empty if it has none of that type."""
    return next((each for each in live.get("status", {}).get("conditions") or [] if each["type"] == kind), {})


def is_terminating(live: Object) -> bool:
    return "deletionTimestamp" in live["metadata"]


def with_metadata(body: Object, **fields: object) -> Object:
    return {**body, "metadata": {**body["metadata"], **fields}}


def reference_to(live: Object) -> Object:
    """The start of a patch that can reach only this very object, and not a later one of the same name."""
    metadata = {field: live["metadata"][field] for field in ("name", "namespace", "uid")}
    return {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata}


def timestamp(now: datetime) -> str:
    return now.strftime("%Y-%m-%dT%H:%M:%SZ")
