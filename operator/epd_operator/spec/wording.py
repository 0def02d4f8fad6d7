"""Rewords pydantic's errors for someone who is editing YAML."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from epd_operator.spec.problems import Problem

_MESSAGES = {
    "model_type": "must be a mapping, such as {{}}",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
    "int_type": "must be a whole number, without quotes",
    "bool_type": "must be true or false, without quotes",
    "string_type": "must be text; put it in quotes",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


def explain(failure: ValidationError, root: type[BaseModel]) -> Iterator[Problem]:
    for error in failure.errors():
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
        yield Problem(path.removeprefix("."), _about_field(error, root) or reword(error))


def reword(error: ErrorDetails) -> str:
    template = _MESSAGES.get(error["type"])
    return template.format_map(error.get("ctx", {})) if template else error["msg"]


def _about_field(error: ErrorDetails, root: type[BaseModel]) -> str | None:
    if error["type"] not in {"missing", "extra_forbidden"}:
        return None
    *parents, name = error["loc"]
    fields = {field.alias or "": field for field in _section_at(root, parents).model_fields.values()}
    if error["type"] == "missing":
        return f"is required. {fields[str(name)].description or ''}".strip()
    if close := get_close_matches(str(name), fields, n=1):
        return f"unknown field; did you mean {close[0]}?"
    return f"unknown field; the fields here are {', '.join(fields)}"


def _section_at(section: type[BaseModel], location: Sequence[int | str]) -> type[BaseModel]:
    for step in location:
        for field in section.model_fields.values():
            if field.alias == step:
                section = next(_sections_in([field.annotation]))
    return section


def _sections_in(annotations: Iterable[Any]) -> Iterator[type[BaseModel]]:
    for annotation in annotations:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        yield from _sections_in(get_args(annotation))
