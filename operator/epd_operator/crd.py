"""`python -m epd_operator.crd`, in a checkout: writes the CRD and the chart's copy of it from the models."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from epd_operator.spec import GROUP, KIND, PLURAL, VERSION, EPDCluster, Spec
from epd_operator.spec.metadata import NAME_PATTERN, NAME_RULE
from epd_operator.spec.status import Status
from epd_operator.spec.units import format_duration, format_size

Schema = dict[str, Any]

CRD_FILE = Path(f"crds/{PLURAL}.{GROUP}.yaml")
CHART_FILE = Path("charts/epd-operator/templates/crd.yaml")

_HEADER = "# Made by `python -m epd_operator.crd` from the models in operator/epd_operator/spec. Do not edit.\n"
_UNITS: dict[str, Any] = {"size": format_size, "duration": format_duration}
_COLUMNS = [
    {"name": "Model", "type": "string", "jsonPath": ".spec.model.name"},
    {"name": "Topology", "type": "string", "jsonPath": ".status.topology"},
    {"name": "Pods", "type": "string", "jsonPath": ".status.pods"},
    {"name": "Ready", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].status'},
    {"name": "Reason", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].reason'},
    {"name": "Endpoint", "type": "string", "jsonPath": ".status.endpoint", "priority": 1},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def definition(annotations: dict[str, str] | None = None) -> Schema:
    root = {
        "type": "object",
        "description": EPDCluster.__doc__,
        "required": ["spec"],
        "x-kubernetes-validations": [
            {"rule": f"self.metadata.name.matches('^{NAME_PATTERN}$')", "message": f"metadata.name must be {NAME_RULE}"}
        ],
        "properties": {
            "apiVersion": {"type": "string", "description": f"{GROUP}/{VERSION}"},
            "kind": {"type": "string", "description": KIND},
            "metadata": {"type": "object"},
            "spec": _schema_of(Spec, "The model, and the pools that serve it."),
            "status": _schema_of(Status, "What the operator last saw."),
        },
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": _COLUMNS,
        "schema": {"openAPIV3Schema": root},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}", **({"annotations": annotations} if annotations else {})},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["epd"]},
            "versions": [version],
        },
    }


def _schema_of(model: type[BaseModel], description: str) -> Schema:
    schema = model.model_json_schema()
    definitions = schema.pop("$defs")
    return _structural({**schema, "description": description}, definitions)


def _structural(node: Schema, definitions: Schema) -> Schema:
    """Kubernetes takes no references, unions with null or `additionalProperties: false`."""
    node = dict(node)
    if "anyOf" in node:
        (present,) = (choice for choice in node.pop("anyOf") if choice != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    _describe_default(node)
    if "exclusiveMinimum" in node:
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    if node.get("additionalProperties") is False:
        del node["additionalProperties"]
    for nested in {"items", "additionalProperties"} & node.keys():
        node[nested] = _structural(node[nested], definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(field, definitions) for name, field in node["properties"].items()}
    return dict(sorted(node.items(), key=lambda item: (item[0] == "properties", item[0])))


def _describe_default(node: Schema) -> None:
    """A default in the schema would be stored in every resource: drift to GitOps tools, and frozen across upgrades."""
    default = node.pop("default", None)
    unit = _UNITS[node.pop("format")] if node.get("format") in _UNITS else None
    if isinstance(default, str | int | float):
        text = unit(default) if unit else json.dumps(default).strip('"')
        node["description"] += f" Default: {text}."


def files() -> dict[Path, str]:
    def dump(crd: Schema) -> str:
        # By way of JSON, so that lists which the models share are not written as YAML aliases.
        return _HEADER + yaml.safe_dump(json.loads(json.dumps(crd)), sort_keys=False, width=120)

    # A template, since Helm never upgrades what is in a chart's crds/. Kept, since deleting it deletes every cluster.
    kept = dump(definition({"helm.sh/resource-policy": "keep"}))
    return {CRD_FILE: dump(definition()), CHART_FILE: "{{- if .Values.crd.install }}\n" + kept + "{{- end }}\n"}


if __name__ == "__main__":
    if len(sys.argv) > 1 or not CHART_FILE.parent.is_dir():
        sys.exit(__doc__)
    for path, text in files().items():
        path.write_text(text)
