"""This reads typed fields from a config.json, and names the field that is missing or wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from epd_simulator.estimates.defaults import DEFAULTS

_T = TypeVar("_T")
_LARGEST = 2**40


class ConfigError(ValueError):
    """A config.json, or one of vLLM's options, does not describe a model that can be estimated."""


@dataclass(frozen=True)
class Section:
    """This is one object of a config. A field that has several names is asked for by all of them."""

    fields: Mapping[str, object]
    path: str = ""

    @classmethod
    def of(cls, value: object, path: str = "") -> Self:
        """Return the object, with what transformers fills in for its `model_type`."""
        if not isinstance(value, dict):
            raise ConfigError(f"{path.rstrip('.') or 'the config'} must be an object")
        return cls(DEFAULTS.get(cls(value, path).kind, {}) | value, path)

    @property
    def kind(self) -> str:
        return self.text("model_type")

    def has(self, *names: str) -> bool:
        return self._first(names) is not None

    def error(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}{name} {problem}")

    def child(self, *names: str) -> Self | None:
        name = self._first(names)
        return None if name is None else self.of(self.fields[name], f"{self.path}{name}.")

    def size(self, *names: str, default: int | None = None) -> int:
        """Return a whole number above 0. Without a default, the field is required."""
        if name := self._first(names):
            return self._whole(name, self.fields[name], least=1)
        if default is None:
            raise self.error(names[0], "is missing")
        return default

    def count(self, *names: str) -> int:
        """Return a whole number that is 0 if the field is left out."""
        name = self._first(names)
        return self._whole(name, self.fields[name], least=0) if name else 0

    def area(self, name: str) -> int:
        """Return the product of a height and a width, or the square of one side."""
        if isinstance(sides := self.fields.get(name), list) and len(sides) == 2:
            return self._whole(name, sides[0], least=1) * self._whole(name, sides[1], least=1)
        return self.size(name) ** 2

    def ratio(self, name: str) -> float:
        value = self.fields.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-3 < value < 1e3:
            raise self.error(name, "is missing" if value is None else f"must be a ratio above 0, not {value!r}")
        return value

    def flag(self, name: str, *, default: bool = False) -> bool:
        return self._typed((name,), bool, "true or false", default)

    def text(self, *names: str) -> str:
        return self._typed(names, str, "a string", "")

    def items(self, kind: type[_T], *names: str) -> list[_T]:
        """Return a list that is empty if the field is left out."""
        wanted = f"a list of {'strings' if kind is str else 'whole numbers'}"
        values: list[_T] = self._typed(names, list, wanted, [])
        if not all(isinstance(value, kind) for value in values):
            raise self.error(self._first(names) or names[0], f"must be {wanted}")
        return values

    def _first(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if self.fields.get(name) is not None), None)

    def _typed(self, names: tuple[str, ...], kind: type[_T], wanted: str, default: _T) -> _T:
        if (name := self._first(names)) is None:
            return default
        if not isinstance(value := self.fields[name], kind):
            raise self.error(name, f"must be {wanted}, not {value!r}")
        return value

    def _whole(self, name: str, value: object, least: int) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= _LARGEST:
            raise self.error(name, f"must be a whole number from {least} to 2^40, not {value!r}")
        return value
