"""Builds values from a parser's events, within bounds, and notes the line of each field."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from epd_operator.api.field_error import FieldError, Location, path_of
from epd_operator.documents.scalars import Scalar, read_plain, read_tagged
from epd_operator.documents.syntax import Events, Malformed
from epd_operator.documents.text import UNDECODED

MAX_SIZE = 10 << 20
MAX_DEPTH = 100


class TooLarge(Malformed):
    """The rest of the file is not read."""


@dataclass
class Tree:
    line: int
    value: Any = None
    flaws: list[FieldError] = field(default_factory=list)

    lines: dict[int, Any] = field(default_factory=dict)
    """For the id of each mapping and list in the value, the lines of its keys or items, in the same shape."""

    def line_of(self, node: Any, path: str, line: int) -> int:
        """The line of `path` below `node`, or of the nearest parent that the file has."""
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
    """For one file. An alias shares its anchor's value, and is counted as a copy, which is what later steps see."""

    def __init__(self, *, lossy: bool) -> None:
        self._lossy, self._size, self._deepest = lossy, 0, 0

    def trees(self, events: Events) -> Iterator[Tree]:
        self._events = events
        for line, event in events:
            self._tree = Tree(line)
            self._anchors: dict[str, _Anchored | None] = {}
            self._tree.value = self._value(line, event, ())
            yield self._tree

    def _value(self, line: int, event: yaml.Event, location: Location) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(line, str(event.anchor), len(location))
        anchor = getattr(event, "anchor", None)
        if anchor:
            self._anchors[anchor] = None
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._reach(line, len(location))
        self._size += len(", ")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(line, event, location)
        else:
            value = self._mapping(location) if isinstance(event, yaml.MappingStartEvent) else self._list(location)
        if anchor:
            self._anchors[anchor] = _Anchored(value, self._size - size, self._deepest - len(location))
        self._deepest = max(deepest, self._deepest)
        return value

    def _reach(self, line: int, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise TooLarge(line, f"is nested more than {MAX_DEPTH} levels deep, which no Kubernetes object needs")

    def _alias(self, line: int, name: str, depth: int) -> Any:
        if name not in self._anchors:
            raise Malformed(line, f"*{name} has no anchor &{name} above it in this document; if it is text, quote it")
        if not (anchored := self._anchors[name]):
            raise Malformed(line, f"the alias *{name} is inside its own anchor, so it never ends")
        self._reach(line, depth + anchored.height)
        self._size += anchored.size
        if self._size > MAX_SIZE:
            raise TooLarge(line, f"its aliases expand to more than {MAX_SIZE >> 20} MiB; use fewer, or split the file")
        return anchored.value

    def _scalar(self, line: int, event: yaml.ScalarEvent, location: Location) -> Scalar:
        text = event.value
        self._size += len(text)
        if self._lossy and UNDECODED in text:
            self._tree.flaws.append(
                FieldError(path_of(location), "holds bytes that are not UTF-8; save the file as UTF-8", line=line)
            )
        try:
            value = read_tagged(event.tag, text) if event.tag else read_plain(text) if event.implicit[0] else text
        except ValueError as error:
            raise Malformed(line, f"{text[:40]!r} does not fit its tag {event.tag}; remove the tag") from error
        if isinstance(value, float) and not math.isfinite(value):
            self._tree.flaws.append(
                FieldError(path_of(location), f"must be finite: Kubernetes has no number {text}", line=line)
            )
        return value

    def _members(self) -> Events:
        for line, event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield line, event

    def _list(self, location: Location) -> list[Any]:
        items, lines = [], []
        for index, (line, event) in enumerate(self._members()):
            items.append(self._value(line, event, (*location, index)))
            lines.append(line)
        self._tree.lines[id(items)] = lines
        return items

    def _mapping(self, location: Location) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        lines: dict[str, int] = {}
        written: dict[str, int] = {}
        for line, event in self._members():
            key = self._key(line, event, location)
            value = self._value(*next(self._events), (*location, key))
            if key == "<<" and isinstance(event, yaml.ScalarEvent) and event.implicit[0]:
                # To kubectl, a merge also replaces the keys that stand above it.
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise Malformed(line, "<< takes a mapping or a list of mappings, such as *name")
                    fields |= merged
                    lines |= self._tree.lines[id(merged)]
            elif key in written:
                hint = "put --- between documents" if key == "apiVersion" and not location else "keep one"
                self._tree.flaws.append(
                    FieldError(
                        path_of((*location, key)), f"duplicate key, first set on line {written[key]}; {hint}", line=line
                    )
                )
            else:
                fields[key], lines[key], written[key] = value, line, line
        self._tree.lines[id(fields)] = lines
        return fields

    def _key(self, line: int, event: yaml.Event, location: Location) -> str:
        key = None if isinstance(event, yaml.CollectionStartEvent) else self._value(line, event, location)
        if key is None or isinstance(key, dict | list):
            raise Malformed(line, "a key must be text; quote it, or if this is a {{ template }}, render it first")
        return key if isinstance(key, str) else json.dumps(key)
