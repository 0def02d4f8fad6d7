"""Finds the objects in a file."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

from epd_operator.api.cluster import GROUP, KIND
from epd_operator.api.field_error import FieldError, Location, path_of
from epd_operator.documents.syntax import Malformed, split
from epd_operator.documents.text import decode
from epd_operator.documents.tree import MAX_SIZE, Builder, TooLarge, Tree


@dataclass(frozen=True)
class Document:
    body: dict[str, Any]
    line: int
    tree: Tree

    flaws: list[FieldError] = field(default_factory=list)
    """Mistakes that the body no longer shows, such as a duplicate key."""

    @property
    def is_cluster(self) -> bool:
        """Either sign is enough, so that a typo in the other is reported and not skipped as a foreign kind."""
        return _is_cluster(self.body)

    def metadata(self, name: str) -> str:
        metadata = self.body.get("metadata")
        value = metadata.get(name) if isinstance(metadata, dict) else None
        return value if isinstance(value, str) else ""

    def locate(self, problem: FieldError) -> FieldError:
        return replace(problem, line=self.tree.line_of(self.body, problem.path, self.line))


@dataclass(frozen=True)
class Source:
    name: str
    documents: list[Document] = field(default_factory=list)

    errors: list[FieldError] = field(default_factory=list)
    """Those that belong to no document."""


def read_source(name: str, stream: IO[bytes]) -> Source:
    source = Source(name)
    content = stream.read(MAX_SIZE + 1)
    if len(content) > MAX_SIZE:
        source.errors.append(
            FieldError("", f"is larger than {MAX_SIZE >> 20} MiB; split it, or check the file's name", line=1)
        )
        return source
    text = decode(content)
    builder = Builder(lossy=text.lossy)
    for events in split(text.content):
        try:
            for tree in builder.trees(events):
                _collect(source, tree)
        except TooLarge as error:
            return Source(name, errors=[FieldError("", error.message, line=error.line)])
        except Malformed as error:
            source.errors.append(FieldError("", error.message, line=error.line))
    return source


def _collect(source: Source, tree: Tree) -> None:
    if isinstance(tree.value, list) and any(map(_is_cluster, tree.value)):
        message = "kubectl reads no bare list; part the objects with ---, or make them the items of a kind: List"
        source.errors.append(FieldError("", message, line=tree.line))
    documents = dict(_objects(tree, tree.value, (), tree.line))
    source.documents.extend(documents.values())
    for error in tree.flaws:
        for location, document in documents.items():
            if error.path.startswith(prefix := f"{path_of(location)}." if location else ""):
                document.flaws.append(replace(error, path=error.path.removeprefix(prefix)))
                break
        else:
            source.errors.append(error)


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
