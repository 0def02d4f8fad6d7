"""This module renders environment variables, and text that must survive the kubelet's expansion."""

import json
import re
from collections.abc import Iterable, Mapping

from epd_operator.api.containers import EnvVar, KeyRef
from epd_operator.render.templating import Object


def literal(text: str) -> str:
    """Escape the text, because the kubelet turns `$(NAME)` into a variable's value, secrets included."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def from_secret(ref: KeyRef) -> Object:
    return {"secretKeyRef": {"name": ref.name, "key": ref.key}}


def from_pod(field_path: str) -> Object:
    return {"fieldRef": {"fieldPath": field_path}}


def environment(ours: Mapping[str, str | Object], users: Iterable[EnvVar]) -> list[Object]:
    """Return a container's `env`, with each name once and its last value. A value of ours is text or a `valueFrom`."""
    merged = dict(ours)
    for variable in users:
        source = variable.value_from
        merged[variable.name] = source.model_dump(by_alias=True, exclude_none=True) if source else variable.value or ""
    return [
        {"name": name, "value": literal(value)} if isinstance(value, str) else {"name": name, "valueFrom": value}
        for name, value in merged.items()
    ]
