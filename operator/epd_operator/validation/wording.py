"""Rewords pydantic's errors for someone who is editing YAML."""

import json
import re
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from epd_operator.api.pod_template import pod_schema
from epd_operator.validation.field_error import FieldError, Location, path_of
from epd_operator.validation.field_tree import fields_at, meant_by
from epd_operator.validation.nearest import did_you_mean, loosely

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
            hint = isinstance(value, str) and did_you_mean(value, choices, fold=loosely)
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
