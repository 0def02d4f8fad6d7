"""This module finds the Kubernetes objects in a file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

from epd_operator.api.cluster import GROUP, KIND
from epd_operator.api.field_error import FieldError
from epd_operator.documents.syntax import Malformed, parse
from epd_operator.documents.tree import MAX_SIZE, Builder, Tree


@dataclass(frozen=True)
class Document:
    """A Document is one object of a file, whether it stands alone or in a List."""

    body: dict[str, Any]
    line: int
    tree: Tree

    errors: list[FieldError] = field(default_factory=list)
    """Mistakes that the body does not show, such as a duplicate key."""

    @property
    def is_cluster(self) -> bool:
        """Say whether the kind or the group is ours. Either is enough, so that a typo in the other is reported."""
        return _is_cluster(self.body)

    def metadata(self, name: str) -> str:
        """Return a field of the metadata, or nothing if it is absent or is not text."""
        metadata = self.body.get("metadata")
        value = metadata.get(name) if isinstance(metadata, dict) else None
        return value if isinstance(value, str) else ""

    def locate(self, error: FieldError) -> FieldError:
        """Return the error with the line of its field."""
        return replace(error, line=self.tree.line_of(self.body, error.path, self.line))


@dataclass(frozen=True)
class Source:
    """A Source holds what was read from one file."""

    name: str
    documents: list[Document] = field(default_factory=list)

    errors: list[FieldError] = field(default_factory=list)
    """Mistakes that belong to no document."""


def read_source(name: str, stream: IO[bytes]) -> Source:
    source, content = Source(name), stream.read(MAX_SIZE + 1)
    try:
        if len(content) > MAX_SIZE:
            raise Malformed(1, f"is larger than {MAX_SIZE >> 20} MiB; split it, or check the file's name")
        for tree in Builder(parse(content)).trees():
            _collect(source, tree)
    except Malformed as error:
        source.errors.append(FieldError("", error.message, line=error.line))
    return source


def _collect(source: Source, tree: Tree) -> None:
    if isinstance(tree.value, list) and any(map(_is_cluster, tree.value)):
        message = "kubectl reads no bare list; part the objects with ---, or make them the items of a kind: List"
        source.errors.append(FieldError("", message, line=tree.line))
    documents = dict(_objects(tree, tree.value, "", tree.line))
    source.documents.extend(documents.values())
    for error in tree.errors:
        # The path of an object in a List is "items[0]." or "items[0].items[1].", and that of a lone one is empty.
        paths = (error.path[: found.end()] for found in re.finditer(r"^|\]\.", error.path))
        path = next((path for path in paths if path in documents), None)
        owner = source if path is None else documents[path]
        owner.errors.append(replace(error, path=error.path.removeprefix(path or "")))


def _objects(tree: Tree, value: object, path: str, line: int) -> Iterator[tuple[str, Document]]:
    if not isinstance(value, dict):
        return
    kind, items = value.get("kind"), value.get("items")
    if isinstance(kind, str) and kind.endswith("List") and isinstance(items, list):
        for index, item in enumerate(items):
            yield from _objects(tree, item, f"{path}items[{index}].", tree.lines[id(items)][index])
    else:
        yield path, Document(value, line, tree)


def _is_cluster(body: object) -> bool:
    if not isinstance(body, dict):
        return False
    kind, version = (text if isinstance(text := body.get(key), str) else "" for key in ("kind", "apiVersion"))
    return kind.lower() == KIND.lower() or version.partition("/")[0] == GROUP
