"""This module looks up the rendered objects, as a kubelet would in the API server."""

import base64
import json
import os
from collections.abc import Iterable
from typing import Any

Manifest = dict[str, Any]


class CannotRun(Exception):
    """This error ends the run. Its message is for the user."""


class Objects:
    """This holds a run's workloads, Secrets and ConfigMaps by kind and name."""

    def __init__(self, objects: Iterable[Manifest]) -> None:
        self._objects = {(item["kind"], _name(item)): item for item in objects}

    def workloads(self) -> list[Manifest]:
        """Return them with their text in the form that reaches a path or a process as UTF-8, under any locale."""
        found = [item for (kind, _), item in self._objects.items() if kind in ("Deployment", "LeaderWorkerSet")]
        return list(json.loads(os.fsdecode(json.dumps(found, ensure_ascii=False).encode())))

    def data(self, kind: str, name: str, optional: bool) -> dict[str, bytes]:
        """Return the entries of a Secret or a ConfigMap."""
        item = self._objects.get((kind, name))
        if item is None:
            if optional:
                return {}
            raise CannotRun(f"the {kind} {name!r} is not in the file; add it as another YAML document")
        encoded, text = ("data", "stringData") if kind == "Secret" else ("binaryData", "data")
        entries = {key: _decode(value, f"{kind} {name!r}", key) for key, value in _texts(item, encoded).items()}
        return entries | {key: value.encode() for key, value in _texts(item, text).items()}

    def entry(self, kind: str, name: str, key: str, optional: bool) -> bytes | None:
        value = self.data(kind, name, optional).get(key)
        if value is None and not optional:
            raise CannotRun(f"the {kind} {name!r} has no key {key!r}")
        return value


def _name(item: Manifest) -> str:
    metadata = item.get("metadata")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("name"), str):
        raise CannotRun(f"a {item['kind']} in the file has no metadata.name")
    return str(metadata["name"])


def _texts(item: Manifest, field: str) -> dict[str, str]:
    entries = item.get(field) or {}
    if not isinstance(entries, dict) or not all(isinstance(text, str) for pair in entries.items() for text in pair):
        raise CannotRun(f"{field} of the {item['kind']} {item['metadata']['name']!r} must map names to strings")
    return entries


def _decode(value: str, owner: str, key: str) -> bytes:
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except ValueError:
        raise CannotRun(f"the key {key!r} of the {owner} is not base64") from None
