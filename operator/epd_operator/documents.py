"""Reads and writes files of Kubernetes objects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from epd_operator.spec import GROUP, KIND


class NotObjects(ValueError):
    """The file is not YAML or JSON."""


@dataclass(frozen=True)
class Document:
    source: str
    """The file's name, for messages."""

    body: dict[str, Any]

    @property
    def is_cluster(self) -> bool:
        """Either sign is enough, so that a typo in the other is reported and not skipped as a foreign kind."""
        return self.body.get("kind") == KIND or str(self.body.get("apiVersion")).startswith(f"{GROUP}/")

    @property
    def label(self) -> str:
        metadata = self.body.get("metadata")
        name = metadata.get("name") if isinstance(metadata, dict) else None
        return f"{self.source}: {name}" if name else self.source


def read_documents(source: str, content: bytes) -> list[Document]:
    try:
        return [Document(source, body) for body in _objects(yaml.safe_load_all(content))]
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise NotObjects(f"{source}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise NotObjects(f"{source}: not valid YAML: {error}") from error


def _objects(values: Iterable[object]) -> Iterator[dict[str, Any]]:
    for value in values:
        if not isinstance(value, dict):
            continue
        if str(value.get("kind")).endswith("List") and isinstance(value.get("items"), list):
            yield from _objects(value["items"])
        else:
            yield value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads 1e9, 0o7 and y as numbers and booleans, where PyYAML sees text that needs no quotes.
        ambiguous = data.lower() in {"y", "n"} or (data[:1] in "+-.0123456789" and not data.startswith("--"))
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_documents(objects: Iterable[dict[str, Any]]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120)
