"""This module lays one pod template over another, much as Kubernetes' strategic merge patch does."""

import posixpath
from typing import Any

Template = dict[str, Any]

LIST_KEYS = {
    **dict.fromkeys(["containers", "initContainers", "volumes", "env", "imagePullSecrets"], "name"),
    **dict.fromkeys(["resourceClaims", "claims", "schedulingGates"], "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
}
"""The field by which the items of a list are matched. Tolerations are appended, and any other list is replaced."""

HANDLERS = {"exec", "httpGet", "tcpSocket", "grpc", "sleep"}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")

# Null means empty here: server-side apply leaves one where it has taken the last key out of a mapping.
_FRAME = {("", "metadata"), ("", "spec"), ("metadata", "labels"), ("metadata", "annotations")}


def merge(*templates: Template) -> Template:
    """Merge the templates, so that later ones win and a null removes a key. The result shares nothing with them."""
    merged: Template = {}
    for template in templates:
        merged = _merge(merged, template, "")
    return merged


def identity(field: str, item: Template) -> object:
    """Return what two items of the list `field` have in common if they are the same item."""
    value = item[LIST_KEYS[field]]
    if field == "ports":
        return value, item.get("protocol") or "TCP"
    return posixpath.normpath(value) if field == "volumeMounts" else value


def _merge(base: Any, patch: Any, field: str) -> Any:
    if isinstance(patch, list):
        return _merge_list(base or [], patch, field)
    if not isinstance(patch, dict):
        return patch
    merged = _kept(base or {}, patch, field)
    for key, value in patch.items():
        if value is not None:
            merged[key] = _merge(merged.get(key), value, key)
        elif (field, key) not in _FRAME:
            merged.pop(key, None)
    return merged


def _kept(base: Template, patch: Template, field: str) -> Template:
    """Return what stays of `base`. Where the fields are alternatives, the patch's choice displaces the base's."""
    given = {key for key, value in patch.items() if value is not None}
    if field in {"env", "volumeMounts"}:
        return {}
    if field in {"volumes", "resourceClaims"}:
        return {key: value for key, value in base.items() if key in given}
    if field in (*PROBES, "postStart", "preStop") and given & HANDLERS:
        return {key: value for key, value in base.items() if key not in HANDLERS - given}
    return dict(base)


def _merge_list(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    if field in LIST_KEYS:
        items = {identity(field, item): item for item in base}
        for item in patch:
            items[identity(field, item)] = _merge(items.get(identity(field, item)), item, field)
        return list(items.values())
    new = [_merge(None, item, field) for item in patch]
    return [*base, *(item for item in new if item not in base)] if field == "tolerations" else new
