"""Finds the objects in a file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from epd_operator.api.cluster import GROUP, KIND
from epd_operator.documents.syntax import Malformed, split
from epd_operator.documents.text import decode
from epd_operator.documents.tree import MAX_SIZE, Builder, Finding, TooLarge, Tree
from epd_operator.validation.field_error import FieldError, Location, path_of


@dataclass(frozen=True)
class Document:
    body: dict[str, Any]
    line: int
    tree: Tree

    flaws: list[Finding] = field(default_factory=list)
    """Mistakes that the body no longer shows, such as a duplicate key."""

    @property
    def is_cluster(self) -> bool:
        """Either sign is enough, so that a typo in the other is reported and not skipped as a foreign kind."""
        return _is_cluster(self.body)

    def metadata(self, name: str) -> str:
        metadata = self.body.get("metadata")
        value = metadata.get(name) if isinstance(metadata, dict) else None
        return value if isinstance(value, str) else ""

    def locate(self, problem: FieldError) -> Finding:
        return Finding(self.tree.line_of(self.body, problem.path, self.line), problem.path, problem.message)


@dataclass(frozen=True)
class Source:
    name: str
    documents: list[Document] = field(default_factory=list)

    errors: list[Finding] = field(default_factory=list)
    """Those that belong to no document."""


def read_source(name: str, stream: IO[bytes]) -> Source:
    source = Source(name)
    content = stream.read(MAX_SIZE + 1)
    if len(content) > MAX_SIZE:
        source.errors.append(Finding(1, "", f"is larger than {MAX_SIZE >> 20} MiB; split it, or check the file's name"))
        return source
    text = decode(content)
    builder = Builder(lossy=text.lossy)
    for events in split(text.content):
        try:
            for tree in builder.trees(events):
                _collect(source, tree)
        except TooLarge as error:
            return Source(name, errors=[Finding(error.line, "", error.message)])
        except Malformed as error:
            source.errors.append(Finding(error.line, "", error.message))
    return source


def _collect(source: Source, tree: Tree) -> None:
    if isinstance(tree.value, list) and any(map(_is_cluster, tree.value)):
        message = "kubectl reads no bare list; part the objects with ---, or make them the items of a kind: List"
        source.errors.append(Finding(tree.line, "", message))
    documents = dict(_objects(tree, tree.value, (), tree.line))
    source.documents.extend(documents.values())
    for line, location, message in tree.flaws:
        depth = next((depth for depth in range(len(location) + 1) if location[:depth] in documents), None)
        findings = source.errors if depth is None else documents[location[:depth]].flaws
        findings.append(Finding(line, path_of(location[depth:]), message))


def _objects(tree: Tree, value: object, location: Location, line: int) -> Iterator[tuple[Location, Document]]:
    if not isinstance(value, dict):
        return
    kind, items = value.get("kind"), value.get("items")
    if isinstance(kind, str) and kind.endswith("List") and isinstance(items, list):
        for index, item in enumerate(items):
            yield from _objects(tree, item, (*location, "items", index), tree.lines[id(items)][index])
    else:
        yield location, Document(value, line, tree)


def _is_cluster(body: object) -> bool:
    if not isinstance(body, dict):
        return False
    kind, version = (text if isinstance(text := body.get(key), str) else "" for key in ("kind", "apiVersion"))
    return kind.lower() == KIND.lower() or version.partition("/")[0] == GROUP
