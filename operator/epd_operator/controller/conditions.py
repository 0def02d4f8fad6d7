"""What the parts of a pass find, before it becomes a condition with a time and a generation."""

import re
from typing import NamedTuple


class Condition(NamedTuple):
    holds: bool | None
    """None if it is not known."""

    reason: str
    message: str


class Fault(NamedTuple):
    reason: str
    message: str

    @property
    def wants_accelerators(self) -> bool:
        return self.reason == "Unschedulable" and bool(re.search(r"Insufficient \S+/", self.message))


class Obstacle(Exception):
    """Keeps the spec from being applied, until a person removes it."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.verdict = Condition(False, reason, message)
