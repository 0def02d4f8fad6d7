"""This module defines how a mistake in a resource is reported, and suggests what a misspelt word was meant to be."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum

Location = tuple[str | int, ...]
"""The keys and indexes that lead to a field."""

_LONGEST_WORD = 100  # bounds the time that a comparison takes


class Severity(StrEnum):
    """An error stops the resource from running. A warning marks something that works but may surprise."""

    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True)
class FieldError:
    """A FieldError says what is wrong with one field, and how to put it right."""

    path: str
    """The field, as in `spec.decode.args[1]`. It is empty for a mistake in a file's syntax."""

    message: str
    """The reason and the fix."""

    severity: Severity = Severity.ERROR

    line: int = 0
    """The field's line, or 0 if the resource was not read from a file."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


def warning(path: str, message: str) -> FieldError:
    return FieldError(path, message, Severity.WARNING)


def path_of(location: Location) -> str:
    """Return the location as Kubernetes writes it, as in `spec.decode.args[1]`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6, fold: Callable[[str], str] = str) -> str | None:
    """Return the choice that is most like `word`, if any is near. Differences that `fold` removes do not count."""
    folded = {fold(choice): choice for choice in choices}
    return next((folded[match] for match in get_close_matches(fold(word[:_LONGEST_WORD]), folded, 1, cutoff)), None)


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6, fold: Callable[[str], str] = str) -> str:
    """Return "did you mean CHOICE?" for the nearest choice, or nothing if none is near."""
    return f"did you mean {guess}?" if (guess := nearest(word, choices, cutoff, fold)) else ""
