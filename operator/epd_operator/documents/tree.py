"""This module builds values from the parser's events, within bounds, and notes the line of each field."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ruamel.yaml.events import AliasEvent, CollectionEndEvent, Event, MappingStartEvent, ScalarEvent

from epd_operator.api.field_error import FieldError, Location, path_of
from epd_operator.documents.scalars import Scalar, read_plain, read_tagged
from epd_operator.documents.syntax import Malformed, line_of

MAX_SIZE = 10 << 20
MAX_DEPTH = 100


@dataclass
class Tree:
    """A Tree is the value of one YAML document, with the line of each of its fields."""

    line: int
    value: Any = None

    errors: list[FieldError] = field(default_factory=list)
    """Mistakes that the value does not show, such as a duplicate key."""

    lines: dict[int, Any] = field(default_factory=dict)
    """For the id of each mapping and list in the value, the lines of its keys or items, in the same shape."""

    def line_of(self, node: Any, path: str, line: int) -> int:
        """Return the line of `path` below `node`, or of the nearest parent that the file has."""
        while step := _first_step(node, path):
            key, path = step
            node, line = node[key], self.lines[id(node)][key]
        return line


def _first_step(node: object, path: str) -> tuple[str | int, str] | None:
    if isinstance(node, list) and (index := re.match(r"\[(\d+)\]\.?", path)) and int(index[1]) < len(node):
        return int(index[1]), path[index.end() :]
    if isinstance(node, dict) and path:
        # A key may hold dots, as nvidia.com/gpu does.
        for end in reversed([boundary.start() for boundary in re.finditer(r"[.\[]|\Z", path)][:MAX_DEPTH]):
            if path[:end] in node:
                return path[:end], path[end:].removeprefix(".")
    return None


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


class Builder:
    """A Builder makes the trees of one file.

    An alias shares its anchor's value, but counts as a copy towards the bounds, because later steps see a copy.
    """

    def __init__(self, events: Iterator[Event]) -> None:
        self._events, self._size, self._deepest = events, 0, 0

    def trees(self) -> Iterator[Tree]:
        for event in self._events:
            self._tree = Tree(line_of(event))
            self._anchors: dict[str, _Anchored | None] = {}
            self._tree.value = self._value(event, ())
            yield self._tree

    def _report(self, event: Event, location: Location, message: str) -> None:
        self._tree.errors.append(FieldError(path_of(location), message, line=line_of(event)))

    def _value(self, event: Any, location: Location) -> Any:
        if isinstance(event, AliasEvent):
            return self._alias(line_of(event), event.anchor, len(location))
        if event.anchor:
            self._anchors[event.anchor] = None
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._reach(line_of(event), len(location))
        self._size += len(", ")
        value: Any
        if isinstance(event, ScalarEvent):
            value = self._scalar(event, location)
        else:
            value = self._mapping(location) if isinstance(event, MappingStartEvent) else self._list(location)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - size, self._deepest - len(location))
        self._deepest = max(deepest, self._deepest)
        return value

    def _reach(self, line: int, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise Malformed(line, f"is nested more than {MAX_DEPTH} levels deep, which no Kubernetes object needs")

    def _alias(self, line: int, name: str, depth: int) -> Any:
        if name not in self._anchors:
            raise Malformed(line, f"*{name} has no anchor &{name} above it in this document; if it is text, quote it")
        if not (anchored := self._anchors[name]):
            raise Malformed(line, f"the alias *{name} is inside its own anchor, so it never ends")
        self._reach(line, depth + anchored.height)
        self._size += anchored.size
        if self._size > MAX_SIZE:
            raise Malformed(line, f"its aliases expand to more than {MAX_SIZE >> 20} MiB; use fewer, or split the file")
        return anchored.value

    def _scalar(self, event: ScalarEvent, location: Location) -> Scalar:
        # JSON writes a character above U+FFFF as two escapes, which the parser leaves apart.
        text = event.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        self._size += len(text)
        written = event.start_mark.buffer[event.start_mark.pointer : event.end_mark.pointer]
        if event.style == '"' and (odd := re.search("\x85|(?<= )[\u2028\u2029]|[\u2028\u2029](?= )", written)):
            self._report(event, location, f"holds a character that ends a line in YAML; write it \\u{ord(odd[0]):04x}")
        try:
            value = read_tagged(event.tag, text) if event.tag else text if event.style else read_plain(text)
        except ValueError:
            raise Malformed(line_of(event), f"{text[:40]!r} does not fit its tag {event.tag}; remove the tag") from None
        if isinstance(value, float) and not math.isfinite(value):
            self._report(event, location, f"must be finite: Kubernetes has no number {text}")
        return value

    def _members(self) -> Iterator[Event]:
        while not isinstance(event := next(self._events), CollectionEndEvent):
            yield event

    def _list(self, location: Location) -> list[Any]:
        items, lines = [], []
        for index, event in enumerate(self._members()):
            items.append(self._value(event, (*location, index)))
            lines.append(line_of(event))
        self._tree.lines[id(items)] = lines
        return items

    def _mapping(self, location: Location) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        lines: dict[str, int] = {}
        written: dict[str, int] = {}
        for event in self._members():
            key, line = self._key(event, location), line_of(event)
            value = self._value(next(self._events), (*location, key))
            if key == "<<" and isinstance(event, ScalarEvent) and not event.style:
                # To kubectl, a merge also replaces the keys that stand above it.
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise Malformed(line, "<< takes a mapping or a list of mappings, such as *name")
                    fields |= merged
                    lines |= self._tree.lines[id(merged)]
            elif key in written:
                hint = "put --- between documents" if key == "apiVersion" and not location else "keep one"
                self._report(event, (*location, key), f"duplicate key, first set on line {written[key]}; {hint}")
            else:
                fields[key], lines[key], written[key] = value, line, line
        self._tree.lines[id(fields)] = lines
        return fields

    def _key(self, event: Event, location: Location) -> str:
        key = self._value(event, location) if isinstance(event, ScalarEvent | AliasEvent) else None
        if key is None or isinstance(key, dict | list):
            message = "a key must be text; quote it, or if this is a {{ template }}, render it first"
            raise Malformed(line_of(event), message)
        return key if isinstance(key, str) else json.dumps(key)
