"""Runs the checks on what can be read of a spec, so that a typo neither hides other mistakes nor invents any.

A field that cannot be read gives way to its default. That default is not what the user meant, so the checks see the
spec through a watcher, and what a check says after it has looked at such a field is left out.
"""

import inspect
import json
from collections.abc import Iterable, Iterator
from typing import Any, cast

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from epd_connector.contracts.labels import ROLES
from epd_operator.api.cluster import EPDCluster, Spec
from epd_operator.validation.checks import CHECKS, pod_overrides
from epd_operator.validation.field_error import FieldError, Location, path_of
from epd_operator.validation.field_tree import meant_by

# For the fields that have no default, and for pools, which change the rules just by being there.
_STAND_INS: dict[Location, Any] = {
    ("spec",): {},
    ("spec", "model"): {},
    ("spec", "model", "name"): "/unread",
    **{("spec", role): {} for role in ROLES},
}
_GONE = object()
_MAX_ROUNDS = 20


def check_the_rest(document: dict[str, Any]) -> list[FieldError]:
    salvage = _Salvage(document)
    spec = salvage.spec()
    return list(dict.fromkeys(salvage.problems(spec))) if spec else []


class _Salvage:
    def __init__(self, document: dict[str, Any]) -> None:
        self._root: dict[Any, Any] = {"spec": _copy(document.get("spec"))}
        self._unread: set[Location] = set()
        self._old_indexes: dict[str, list[int]] = {}

    def spec(self) -> Spec | None:
        for _ in range(_MAX_ROUNDS):
            try:
                return Spec.model_validate(self._root["spec"])
            except ValidationError as failure:
                for error in failure.errors():
                    self._mend(("spec", *error["loc"]), error)
                self._close_gaps(self._root, ())
        return None

    def problems(self, spec: Spec) -> Iterator[FieldError]:
        unread = {path_of(location) for location in self._unread}
        for check in CHECKS:
            read: set[Location] = set()
            for problem in check(cast(Spec, _Watcher(spec, ("spec",), read))):
                guessed = [location for location in read if not self._unread.isdisjoint(_prefixes(location))]
                steps = tuple(problem.path.replace("[", ".").split("."))
                # A template's parts refer to each other, as a mount does to a volume. An override is wrong by itself.
                if "podTemplate" in steps and check not in pod_overrides.CHECKS:
                    guessed += [location for location in self._unread if "podTemplate" in location]
                if unread.isdisjoint(map(path_of, _prefixes(steps))) and all(_apart(steps, at) for at in guessed):
                    yield type(problem)(self._old_path(problem.path), problem.message)

    def _mend(self, location: Location, error: ErrorDetails) -> None:
        found, parent = self._follow(location)
        if error["type"] == "extra_forbidden":
            for meant in meant_by(EPDCluster, location):
                if self._follow(meant)[0] != meant:
                    self._stand_in(meant)
            if found == location:
                parent[found[-1]] = _GONE
        elif location in _STAND_INS:
            self._stand_in(location)
        elif found not in _STAND_INS:
            lacks_quotes = error["type"] == "string_type" and isinstance(error["input"], int | float)
            parent[found[-1]] = json.dumps(error["input"]) if lacks_quotes and found == location else _GONE
            self._unread.add(found)

    def _stand_in(self, location: Location) -> None:
        self._unread.add(location)
        found, parent = self._follow(location[:-1])
        holder = parent[found[-1]] if found else self._root
        if location in _STAND_INS and found == location[:-1] and isinstance(holder, dict):
            holder[location[-1]] = _copy(_STAND_INS[location])

    def _follow(self, location: Location) -> tuple[Location, Any]:
        """As much of the location as exists, and what holds its last step."""
        parent, node = None, cast(Any, self._root)
        for depth, step in enumerate(location):
            if not (step in node if isinstance(node, dict) else isinstance(node, list) and step in range(len(node))):
                return location[:depth], parent
            parent, node = node, node[step]
        return location, parent

    def _close_gaps(self, node: object, location: Location) -> None:
        if isinstance(node, dict):
            for key, value in list(node.items()):
                if value is _GONE:
                    del node[key]
                self._close_gaps(value, (*location, key))
        elif isinstance(node, list):
            old = self._old_indexes.get(path_of(location), range(len(node)))
            if any(item is _GONE for item in node):
                kept = [(index, item) for index, item in zip(old, node, strict=False) if item is not _GONE]
                self._old_indexes[path_of(location)], node[:] = [index for index, _ in kept], [item for _, item in kept]
            for index, item in enumerate(node):
                self._close_gaps(item, (*location, index))

    def _old_path(self, path: str) -> str:
        """Items that followed an unreadable one get their numbers back."""
        for head, indexes in sorted(self._old_indexes.items(), reverse=True):
            index, _, rest = path.removeprefix(f"{head}[").partition("]")
            if index.isdigit() and int(index) < len(indexes):
                path = f"{head}[{indexes[int(index)]}]{rest}"
        return path


class _Watcher:
    """Stands for a section, and notes which of its plain values are read, also through its properties and methods."""

    def __init__(self, section: BaseModel, location: Location, read: set[Location]) -> None:
        self._section, self._location, self._read = section, location, read

    def __getattr__(self, name: str) -> Any:
        """Only the first time. The checks read the same few fields thousands of times."""
        value = self.__dict__[name] = self._look_up(name)
        return value

    def _look_up(self, name: str) -> Any:
        kind = type(self._section)
        if name not in kind.model_fields:
            member = None if hasattr(BaseModel, name) else inspect.getattr_static(kind, name, None)
            is_code = isinstance(member, property) or inspect.isfunction(member)
            return cast(Any, member).__get__(self) if is_code else getattr(self._section, name)
        value, location = getattr(self._section, name), (*self._location, to_camel(name))
        if isinstance(value, BaseModel):
            return _Watcher(value, location, self._read)
        if not isinstance(value, list | dict):
            self._read.add(location)
        return value


def _apart(one: Location, other: Location) -> bool:
    """A check that goes from pool to pool still has something true to say about the next."""
    return one[1:2] != other[1:2] and {*one[1:2], *other[1:2]} <= set(ROLES)


def _prefixes(location: Location) -> Iterable[Location]:
    return (location[:length] for length in range(1, len(location) + 1))


def _copy(node: Any) -> Any:
    """Unlike deepcopy, parts the fields that share a YAML anchor."""
    if isinstance(node, dict):
        return {key: _copy(value) for key, value in node.items()}
    return [_copy(item) for item in node] if isinstance(node, list) else node
