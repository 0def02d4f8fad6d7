"""This module rewords pydantic's errors of shape (unknown, missing and mistyped fields) for someone who edits YAML."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from epd_operator.api.field_error import FieldError, Location, did_you_mean, nearest, path_of
from epd_operator.api.pod_template import pod_schema

_MESSAGES = {
    "model_type": "must be a mapping, such as {{}}",
    "dict_type": "must be a mapping",
    "list_type": "must be a list; put it in [ ], or start each item with a dash",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "too_long": "must have a length of at most {max_length}",
    "string_too_long": "must be at most {max_length} characters",
    "value_error": "{error}",
}


def explain(failure: ValidationError, root: type[BaseModel]) -> Iterator[FieldError]:
    """Yield an error for each of pydantic's. A field that was only misspelt is not also reported as missing."""
    errors = failure.errors()
    guesses = {error["loc"]: meant_by(root, error["loc"]) for error in errors if error["type"] == "extra_forbidden"}
    misspelt = {meant for location, guess in guesses.items() for meant in guess if meant[:-1] == location[:-1]}
    for error in errors:
        location = error["loc"]
        if error["type"] == "extra_forbidden":
            yield FieldError(path_of(location), f"unknown field; {_instead(location, guesses[location], root)}")
        elif error["type"] == "missing":
            if location not in misspelt:
                yield FieldError(path_of(location), _required(location, root))
        elif location[-1:] == ("[key]",):
            yield FieldError(path_of(location[:-1]), f"the key {reword(error)}")
        else:
            yield FieldError(path_of(location), reword(error))


def reword(error: ErrorDetails) -> str:
    """Return the message for one of pydantic's errors."""
    value, context = error["input"], error.get("ctx", {})
    match error["type"]:
        case "int_type":
            quoted = isinstance(value, str) and bool(re.fullmatch(r"-?[0-9]{1,18}", value))
            return "must be a whole number" + (", without quotes" if quoted else f", not {_shown(value)}")
        case "bool_type":
            quoted = isinstance(value, str) and value.lower() in {"true", "false"}
            return "must be true or false" + (", without quotes" if quoted else f", not {_shown(value)}")
        case "string_type":
            is_one_pair = isinstance(value, dict) and len(value) == 1  # how YAML reads an item with ": " in it
            fix = "; put it in quotes" if isinstance(value, int | float) or is_one_pair else ""
            return f"must be text, not {_shown(value)}{fix}"
        case "literal_error":
            choices = re.findall("'([^']*)'", context["expected"])
            hint = isinstance(value, str) and did_you_mean(value, choices, fold=_fold)
            return f"must be {context['expected']}" + (f"; {hint}" if hint else "")
    template = _MESSAGES.get(error["type"])
    return template.format_map(context) if template else error["msg"]


def _required(location: Location, root: type[BaseModel]) -> str:
    field = fields_at(root, location[:-1]).get(str(location[-1]))
    if field and get_origin(field.annotation) is Literal:
        return f"is required; write {' or '.join(get_args(field.annotation))}"
    return f"is required. {field.description}" if field and field.description else "is required"


def _instead(location: Location, guesses: list[Location], root: type[BaseModel]) -> str:
    if not guesses and "podTemplate" in fields_at(root, location[:-1]) and location[-1] in pod_schema()["PodSpec"]:
        return f"did you mean {path_of(location[:-1])}.podTemplate.spec.{location[-1]}?"
    if not guesses:
        return f"the fields here are {', '.join(fields_at(root, location[:-1]))}"
    names = [str(guess[-1]) if guess[:-1] == location[:-1] else path_of(guess) for guess in guesses]
    return f"did you mean {' or '.join(names)}?"


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a mapping"
    if isinstance(value, str):
        return repr(value[:40])
    return "empty" if value is None else json.dumps(value, default=str)


def fields_of(section: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in section.model_fields.items()}


def section_in(field: FieldInfo) -> type[BaseModel] | None:
    """Return the section that the field is, or is a list of."""
    classes = (part for part in _parts([field.annotation]) if isinstance(part, type))
    return next((each for each in classes if issubclass(each, BaseModel)), None)


def fields_at(root: type[BaseModel], location: Location) -> dict[str, FieldInfo]:
    """Return the fields of the section at `location`. A free-form field has none."""
    fields = fields_of(root)
    for step in location:
        if isinstance(step, str):
            section = section_in(fields[step]) if step in fields else None
            fields = fields_of(section) if section else {}
    return fields


def meant_by(root: type[BaseModel], location: Location) -> list[Location]:
    """Return the fields that an unknown one may stand for: a neighbour of nearly its name, or its namesakes."""
    parent, name = location[:-1], str(location[-1])
    neighbours = fields_at(root, parent)
    if typo := nearest(name, neighbours, 0.85, _fold):
        return [(*parent, typo)]
    namesakes = [other for other in _locations(root) if _fold(str(other[-1])) == _fold(name)]
    if namesakes:
        least = min(_distance(parent, other) for other in namesakes)
        return [other for other in namesakes if _distance(parent, other) == least]
    longer = [other for other in neighbours if len(other) > 3 and _fold(name).startswith(_fold(other))]
    guess = nearest(name, neighbours, 0.7, _fold) or (longer[0] if longer else None)
    return [(*parent, guess)] if guess else []


def _distance(parent: Location, field: Location) -> int:
    shared = 0
    while shared < min(len(parent), len(field) - 1) and parent[shared] == field[shared]:
        shared += 1
    return len(parent) + len(field) - 2 * shared


@functools.cache
def _locations(section: type[BaseModel]) -> list[Location]:
    found: list[Location] = []
    for name, field in fields_of(section).items():
        found.append((name,))
        if (inner := section_in(field)) and all(get_origin(part) is not list for part in _parts([field.annotation])):
            found += [(name, *location) for location in _locations(inner)]
    return found


def _parts(annotations: Iterable[Any]) -> Iterator[Any]:
    for annotation in annotations:
        yield annotation
        yield from _parts(get_args(annotation))


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
