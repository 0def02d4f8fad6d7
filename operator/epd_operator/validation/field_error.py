"""What a check reports."""

from dataclasses import dataclass

Location = tuple[str | int, ...]
"""The keys and indexes that lead to a field."""


def path_of(location: Location) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")


@dataclass(frozen=True)
class FieldError:
    """A mistake that stops the resource from running."""

    path: str
    """The field, as in `spec.decode.args[1]`."""

    message: str
    """The reason and the fix."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class Risk(FieldError):
    """Something that works but may surprise. It is reported as a warning."""
