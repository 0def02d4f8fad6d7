"""What stood in the way in one pass. An obstacle stops its own step, and repair and scaling go on around it."""

from collections.abc import Iterator
from contextlib import contextmanager

from epd_operator.controller.conditions import Condition, Obstacle
from epd_operator.kube.api import ApiError

_NO_KEY = "KeyUnusable"


class Obstacles:
    def __init__(self) -> None:
        self.found: list[Condition] = []

    @property
    def stop_updates(self) -> bool:
        """Whether new pods might lack something. They do not need the key's Secret, since they read the keyring."""
        return any(each.reason != _NO_KEY for each in self.found)

    @property
    def lack_the_key(self) -> bool:
        return any(each.reason == _NO_KEY for each in self.found)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Ends the block at an obstacle, and keeps that. A failure that may pass by itself still ends the pass."""
        try:
            yield
        except Obstacle as obstacle:
            self._keep(obstacle.verdict)
        except ApiError as refusal:
            if not refusal.is_lasting:
                raise
            self._keep(Condition(False, "ChildRefused", str(refusal)))

    def _keep(self, verdict: Condition) -> None:
        if verdict not in self.found:
            self.found.append(verdict)
