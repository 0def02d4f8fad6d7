"""This lists the charts' values and the operator's rights, each with the comment that stands above it in the chart."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml
from hack.reference.markdown import quoted, required, table

from rig.paths import CHECKOUT

_CHARTS = CHECKOUT / "charts"


def _comment_above(lines: Sequence[str], node: yaml.Node) -> str:
    above = (line.strip() for line in reversed(lines[: node.start_mark.line]))
    comments = list(itertools.takewhile(lambda line: line.startswith("#"), above))
    return " ".join(line.removeprefix("#").strip() for line in reversed(comments))


def _values(lines: Sequence[str], node: yaml.Node, schema: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    """Yield a row for each key that has a comment. One without must be a section, whose keys are listed instead."""
    if missing := schema["properties"].keys() - {key.value for key, _ in node.value} - {"global"}:
        raise ValueError(f"values.yaml lacks {prefix}{min(missing)}, which its schema has")
    for key, value in node.value:
        path, field = prefix + key.value, schema["properties"][key.value]
        if text := _comment_above(lines, key):
            default = json.dumps(yaml.safe_load(yaml.serialize(value)))
            choices = quoted(field.get("enum", ()))
            yield [f"`{path}`", f"`{default}`", f"{text} One of {choices}." if choices else text]
        elif "properties" in field and value.value:
            yield from _values(lines, value, field, f"{path}.")
        else:
            raise ValueError(f"{path} has no comment above it in values.yaml")


def _chart(name: str) -> str:
    folder = _CHARTS / name
    text, schema = (folder / "values.yaml").read_text(), json.loads((folder / "values.schema.json").read_text())
    description = yaml.safe_load((folder / "Chart.yaml").read_text())["description"]
    rows = _values(text.splitlines(), yaml.compose(text), schema)
    return f"## {name}\n\n{description}.\n\n{table(('Value', 'Default', 'Meaning'), rows)}"


def _rules(template: str) -> Iterator[list[str]]:
    """Yield a row for each rule that this template of _rights.tpl defines."""
    source = (_CHARTS / "epd-operator/templates/_rights.tpl").read_text()
    (text,) = re.findall(rf'(?s)define "epd-operator.{template}" -}}}}\n(.*?){{{{- end', source)
    text = text.replace('{{ include "epd-operator.name" . }}', "own")
    for node, rule in zip(yaml.compose(text).value, yaml.safe_load(text), strict=True):
        why = required(f"the rule for {rule['resources']} in _rights.tpl", _comment_above(text.splitlines(), node))
        groups = ", ".join(f"`{group}`" if group else "core" for group in rule["apiGroups"])
        resources = quoted(rule["resources"])
        yield [groups, resources + (", only its own" if "resourceNames" in rule else ""), ", ".join(rule["verbs"]), why]


def page() -> str:
    heads = "API group", "Resources", "Verbs", "Why"
    return "\n\n".join(
        [
            "# Chart values",
            "Each chart's schema refuses any other key.",
            _chart("epd-operator"),
            _chart("epd-cluster"),
            "## The operator's rights",
            "It has these in each namespace of `watchNamespaces`, or else in all:",
            table(heads, _rules("rules")),
            "And these in its own namespace:",
            table(heads, _rules("leaseRules")),
        ]
    )
