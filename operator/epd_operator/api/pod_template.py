"""This module defines the type of the podTemplate fields, which is free-form in the CRD and a pod's schema here."""

import functools
import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationError, WithJsonSchema
from pydantic_core import InitErrorDetails

from epd_operator.api.field_error import FieldError, nearest
from epd_operator.api.pod_merge import LIST_KEYS, Template, identity
from epd_operator.api.pod_values import contradictions, errors_in_value
from epd_operator.api.units import parse_quantity

_SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "must be text; put it in quotes"),
    "int": ((int,), "must be a whole number, without quotes"),
    "bool": ((bool,), "must be true or false, without quotes"),
    "int-or-str": ((int, str), "must be a port's number or name"),
}
_MOST_FIELDS_LISTED = 12


@functools.cache
def pod_schema() -> dict[str, dict[str, str]]:
    """Return the fields of each kind in a pod. hack/pod_fields.py makes the table, and explains its notation."""
    table: dict[str, dict[str, str]] = json.loads(files(__package__).joinpath("pod_fields.json").read_bytes())
    return table


def _errors(value: Any, kind: str, path: str) -> Iterator[FieldError]:
    if kind.startswith("["):
        yield from _in_list(value, kind[1:-1], path)
    elif kind in _SCALARS or kind == "quantity":
        yield from (FieldError(path, message) for message in _in_scalar(value, kind))
    elif not isinstance(value, dict):
        yield FieldError(path, "must be a mapping")
    elif odd := [key for key in value if not isinstance(key, str)]:
        yield FieldError(path, f"has the key {odd[0]}, which is not text; put it in quotes")
    elif kind.startswith("{"):
        for key, item in value.items():
            yield from () if item is None else _errors(item, kind[1:-1], f"{path}.{key}")
    else:
        yield from list(_in_object(value, kind, path)) or (
            FieldError(path, message) for message in contradictions(value, kind)
        )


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


def _in_list(value: Any, kind: str, path: str) -> Iterator[FieldError]:
    if not isinstance(value, list):
        yield FieldError(path, "must be a list")
        return
    field, seen = path.rpartition(".")[2], set()
    for index, item in enumerate(value):
        found = list(_errors(item, kind, f"{path}[{index}]"))
        yield from found
        if not found and field in LIST_KEYS:
            key = LIST_KEYS[field]
            if item.get(key) is None:
                yield FieldError(f"{path}[{index}].{key}", "is required")
            elif identity(field, item) in seen:
                yield FieldError(f"{path}[{index}].{key}", f"{item[key]} is in this list twice; keep one")
            else:
                seen.add(identity(field, item))


def _in_object(value: Template, kind: str, path: str) -> Iterator[FieldError]:
    fields = pod_schema()[kind]
    for key, item in value.items():
        if key not in fields:
            yield FieldError(f"{path}.{key}", f"unknown field; {_hint(key, kind)}")
        elif item is not None:
            here = f"{path}.{key}"
            yield from list(_errors(item, fields[key].rstrip("!"), here)) or errors_in_value(kind, key, item, here)
    for key, field in fields.items():
        # A template need not repeat the containers that the operator gives the pod.
        if field.endswith("!") and value.get(key) is None and key != "containers":
            yield FieldError(f"{path}.{key}", "is required")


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
        InitErrorDetails(
            type="value_error", loc=(each.path[1:],) if each.path else (), input=None, ctx={"error": each.message}
        )
        for each in _errors(template, "PodTemplateSpec", "")
    ]
    if found:
        raise ValidationError.from_exception_data("PodTemplate", found)
    return template


PodTemplate = Annotated[
    dict[Any, Any],
    AfterValidator(_fits_a_pod),
    WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True}),
]
