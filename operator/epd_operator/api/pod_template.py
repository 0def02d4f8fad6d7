"""The type of the podTemplate fields: free-form in the CRD, and held to the pod's schema here."""

import functools
import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationError, WithJsonSchema
from pydantic_core import InitErrorDetails

from epd_operator.api.pod_merge import LIST_KEYS, Template, identity
from epd_operator.api.pod_values import Mistake, contradictions, mistakes_in_value
from epd_operator.api.units import parse_quantity
from epd_operator.validation.field_error import Location
from epd_operator.validation.nearest import nearest

_SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "must be text; put it in quotes"),
    "int": ((int,), "must be a whole number, without quotes"),
    "bool": ((bool,), "must be true or false, without quotes"),
    "int-or-str": ((int, str), "must be a port's number or name"),
}
_MOST_FIELDS_LISTED = 12


@functools.cache
def pod_schema() -> dict[str, dict[str, str]]:
    """Made by hack/pod_fields.py, which explains the notation."""
    table: dict[str, dict[str, str]] = json.loads(files(__package__).joinpath("pod_fields.json").read_bytes())
    return table


def _mistakes(value: Any, kind: str, at: Location) -> Iterator[Mistake]:
    if kind.startswith("["):
        yield from _in_list(value, kind[1:-1], at)
    elif kind in _SCALARS or kind == "quantity":
        yield from ((at, message) for message in _in_scalar(value, kind))
    elif not isinstance(value, dict):
        yield at, "must be a mapping"
    elif odd := [key for key in value if not isinstance(key, str)]:
        yield at, f"has the key {odd[0]}, which is not text; put it in quotes"
    elif kind.startswith("{"):
        for key, item in value.items():
            yield from () if item is None else _mistakes(item, kind[1:-1], (*at, key))
    else:
        yield from list(_in_object(value, kind, at)) or ((at, message) for message in contradictions(value, kind))


def _in_scalar(value: Any, kind: str) -> Iterator[str]:
    if kind == "quantity":
        try:
            if parse_quantity(value) < 0:
                yield "must not be negative"
        except ValueError as error:
            yield str(error)
    elif type(value) not in _SCALARS[kind][0]:
        yield _SCALARS[kind][1]
    elif isinstance(value, int) and not 0 <= value < 2**63:
        yield "must not be negative" if value < 0 else "is too large"
    elif isinstance(value, str) and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
        yield "must be text without a NUL character or half of a surrogate pair"


def _in_list(value: Any, kind: str, at: Location) -> Iterator[Mistake]:
    if not isinstance(value, list):
        yield at, "must be a list"
        return
    field, seen = str(at[-1]), set()
    for index, item in enumerate(value):
        found = list(_mistakes(item, kind, (*at, index)))
        yield from found
        if not found and field in LIST_KEYS:
            key = LIST_KEYS[field]
            if item.get(key) is None:
                yield (*at, index, key), "is required"
            elif identity(field, item) in seen:
                yield (*at, index, key), f"{item[key]} is in this list twice; keep one"
            else:
                seen.add(identity(field, item))


def _in_object(value: Template, kind: str, at: Location) -> Iterator[Mistake]:
    fields = pod_schema()[kind]
    for key, item in value.items():
        if key not in fields:
            yield (*at, key), f"unknown field; {_hint(key, kind)}"
        elif item is not None:
            here = (*at, key)
            yield from list(_mistakes(item, fields[key].rstrip("!"), here)) or mistakes_in_value(kind, key, item, here)
    for key, field in fields.items():
        # A template need not repeat the containers that the operator gives the pod.
        if field.endswith("!") and value.get(key) is None and key != "containers":
            yield (*at, key), "is required"


def _hint(key: str, kind: str) -> str:
    if key.startswith("$"):
        return "patch directives are not supported; null removes a key, and an item of the same name replaces one"
    fields = pod_schema()[kind]
    here = {name.lower(): name for name in fields}
    below: dict[str, str] = {}
    for name, field in fields.items():
        for inner in pod_schema().get(field.strip("[]!"), ()):
            below.setdefault(inner.lower(), f"{name}[].{inner}" if field.startswith("[") else f"{name}.{inner}")
    for names, cutoff in (here, 0.85), (below, 0.9), (here, 0.6):
        if close := nearest(key.lower(), names, cutoff):
            return f"did you mean {names[close]}?"
    if len(fields) > _MOST_FIELDS_LISTED:
        return f"a Kubernetes {kind} has none like it"
    return f"the fields here are {', '.join(fields)}"


def _fits_a_pod(template: Template) -> Template:
    found = [
        InitErrorDetails(type="value_error", loc=at, input=None, ctx={"error": ValueError(message)})
        for at, message in _mistakes(template, "PodTemplateSpec", ())
    ]
    if found:
        raise ValidationError.from_exception_data("PodTemplate", found)
    return template


PodTemplate = Annotated[
    dict[Any, Any],
    AfterValidator(_fits_a_pod),
    WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True}),
]
