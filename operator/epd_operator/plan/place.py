"""A value in a free-form field, together with the path by which an error names it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Place:
    path: str
    value: Any

    def __getitem__(self, key: str) -> "Place":
        """What is absent has the value None, at any depth."""
        return Place(f"{self.path}.{key}", (self.value or {}).get(key))

    def __contains__(self, key: str) -> bool:
        """True for a key that is given as null, too."""
        return key in (self.value or {})

    def fields(self) -> Iterator[tuple[str, "Place"]]:
        return ((key, self[key]) for key in self.value or {})

    def nulls(self) -> Iterator["Place"]:
        """At any depth."""
        if self.value is None:
            yield self
        elif isinstance(self.value, dict | list):
            for inner in self.items() if isinstance(self.value, list) else dict(self.fields()).values():
                yield from inner.nulls()

    def items(self) -> Iterator["Place"]:
        return (Place(f"{self.path}[{index}]", item) for index, item in enumerate(self.value or []))
