"""A JSON Schema, in draft 7, which is the one that every editor reads."""

from epd_operator.api.cluster import KIND, EPDCluster
from epd_operator.crdgen.schema import UNIT, Schema, map_children, tree_of


def json_schema() -> Schema:
    root = _for_editors(tree_of(EPDCluster, EPDCluster.__doc__ or ""))
    root["properties"]["status"] = {"type": ["object", "null"], "description": "Written by the operator."}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": KIND, **root}


def _for_editors(node: Schema) -> Schema:
    node = map_children(node, _for_editors) | ({"type": ["string", "number"]} if UNIT in node else {})
    for name, field in node.get("properties", {}).items():
        # A blank field is an absent one, except those that the CRD marks, whose null is kept in order to be refused.
        if not field.pop("nullable", False) and name not in node.get("required", ()):
            _allow_null(field)
    return {keyword: value for keyword, value in node.items() if not keyword.startswith("x-")}


def _allow_null(field: Schema) -> None:
    if kinds := field.get("type"):
        field["type"] = [*([kinds] if isinstance(kinds, str) else kinds), "null"]
    if "enum" in field:
        field["enum"] = [*field["enum"], None]
