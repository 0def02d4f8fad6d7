"""Which fields the resource has, and where."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from epd_operator.validation.field_error import Location
from epd_operator.validation.nearest import loosely, nearest


def fields_of(section: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in section.model_fields.items()}


def section_in(field: FieldInfo) -> type[BaseModel] | None:
    """The section that the field is, or is a list of."""
    return next((part for part in _parts([field.annotation]) if _is_section(part)), None)


def fields_at(root: type[BaseModel], location: Location) -> dict[str, FieldInfo]:
    """Empty below a field of free form."""
    fields = fields_of(root)
    for step in location:
        if isinstance(step, str):
            section = section_in(fields[step]) if step in fields else None
            fields = fields_of(section) if section else {}
    return fields


def meant_by(root: type[BaseModel], location: Location) -> list[Location]:
    """The fields that an unknown one may stand for: a neighbour of nearly its name, or its namesakes elsewhere."""
    parent, name = location[:-1], str(location[-1])
    neighbours = fields_at(root, parent)
    if typo := nearest(name, neighbours, 0.85, loosely):
        return [(*parent, typo)]
    namesakes = [other for other in _locations(root) if loosely(str(other[-1])) == loosely(name)]
    if namesakes:
        least = min(_distance(parent, other) for other in namesakes)
        return [other for other in namesakes if _distance(parent, other) == least]
    longer = [other for other in neighbours if len(other) > 3 and loosely(name).startswith(loosely(other))]
    guess = nearest(name, neighbours, 0.7, loosely) or (longer[0] if longer else None)
    return [(*parent, guess)] if guess else []


def _distance(parent: Location, field: Location) -> int:
    shared = 0
    while shared < min(len(parent), len(field) - 1) and parent[shared] == field[shared]:
        shared += 1
    return len(parent) + len(field) - 2 * shared


@functools.cache
def _locations(section: type[BaseModel]) -> list[Location]:
    """Of every field outside a list."""
    found: list[Location] = []
    for name, field in fields_of(section).items():
        found.append((name,))
        if (inner := section_in(field)) and all(get_origin(part) is not list for part in _parts([field.annotation])):
            found += [(name, *location) for location in _locations(inner)]
    return found


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _parts(annotations: Iterable[Any]) -> Iterator[Any]:
    for annotation in annotations:
        yield annotation
        yield from _parts(get_args(annotation))
