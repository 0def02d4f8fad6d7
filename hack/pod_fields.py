"""`python -m hack.pod_fields`: writes the names and types of a pod template's fields, from the kubernetes package.

`epd validate` reads the result, because importing that package would take longer than all the rest of its work.
"""

import json
import re
from pathlib import Path

from kubernetes import client

FILE = Path(__file__).parents[1] / "operator/epd_operator/api/pod_fields.json"

_SCALARS = {"str": "str", "int": "int", "bool": "bool", "object": "int-or-str"}
# The package has these as plain text.
_QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}
# Kubernetes ignores or refuses the rest of a template's metadata. kubectl writes a null creationTimestamp there.
_METADATA = {"labels": "{str}", "annotations": "{str}", "creationTimestamp": "str"}


def table() -> dict[str, dict[str, str]]:
    """Each type's fields. `[T]` is a list, `{T}` a mapping, and a final `!` marks a required field."""
    types = {"ObjectMeta": _METADATA}

    def describe(kind: str, field: str) -> str:
        if inner := re.fullmatch(r"List\[(.+)\]", kind):
            return f"[{describe(inner[1], field)}]"
        if inner := re.fullmatch(r"Dict\[str, (.+)\]", kind):
            return f"{{{describe(inner[1], field)}}}"
        if kind in _SCALARS:
            return "quantity" if field in _QUANTITIES else _SCALARS[kind]
        name, model = kind.rpartition("V1")[2], getattr(client, kind)
        if name not in types:
            types[name] = {}
            for attribute, key in model.attribute_map.items():
                required = any(key in (own, its.alias, its.serialization_alias) for own, its in _required(model))
                types[name][key] = describe(model.openapi_types[attribute], key) + ("!" if required else "")
        return name

    describe("V1PodTemplateSpec", "")
    return types


def _required(model):
    return [(name, field) for name, field in model.model_fields.items() if field.is_required()]


def text() -> str:
    lines = (f"{json.dumps(name)}: {json.dumps(fields)}" for name, fields in sorted(table().items()))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    FILE.write_text(text())
