"""A model's schema as one tree, from which each generated file takes what it needs."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from epd_operator.api.units import format_duration, format_size

Schema = dict[str, Any]

SECTION, UNIT = "x-section", "x-unit"
"""Our own keywords: the name of the model's class, and size, duration or quantity."""

_FORMATTERS: dict[str, Callable[[Any], str]] = {"size": format_size, "duration": format_duration, "quantity": str}


def tree_of(model: type[BaseModel], description: str) -> Schema:
    """It has no references or unions with null, and its defaults are as a user would write them."""
    schema = model.model_json_schema()
    definitions = {name: {**section, SECTION: name} for name, section in schema.pop("$defs", {}).items()}
    return _inline({**schema, SECTION: model.__name__, "description": description}, definitions)


def map_children(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    node = dict(node)
    for nested in "items", "additionalProperties":
        if isinstance(node.get(nested), dict):
            node[nested] = change(node[nested])
    if "properties" in node:
        node["properties"] = {name: change(field) for name, field in node["properties"].items()}
    return dict(sorted(node.items(), key=lambda item: (item[0] == "properties", item[0])))


def default_of(node: Schema) -> str | None:
    return json.dumps(node["default"]).strip('"') if "default" in node else None


def _inline(node: Schema, definitions: Schema) -> Schema:
    node = dict(node)
    if "anyOf" in node:
        (present,) = (choice for choice in node.pop("anyOf") if choice != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if node.get("format") in _FORMATTERS:
        node[UNIT] = node.pop("format")
    default = node.pop("default", None)
    if isinstance(default, str | int | float):
        node["default"] = _FORMATTERS[node[UNIT]](default) if UNIT in node else default
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    return map_children(node, lambda child: _inline(child, definitions))
