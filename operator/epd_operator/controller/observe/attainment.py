"""This module sums the routers' counts of requests that met `spec.slo` into one figure for the status.

Under load the counts differ at every poll. The figure is a whole percentage that changes at most every 30 s, so that it
causes few reconciles and writes.
"""

import math
import time
from collections.abc import Callable, Iterable

from epd_connector.contracts.routes import Attainment

_HELD_FOR = 30


class SloAttainment:
    """This holds each router's latest counts, and calls `notify` when `percent` changes."""

    def __init__(self, percent: int | None, notify: Callable[[], None]) -> None:
        self.percent = percent
        """None if there were no requests. It starts as the status has it, so that a new leader need not write."""
        self._notify, self._changed = notify, -math.inf
        self._counts: dict[str, Attainment | None] = {}
        """By the router's name. None until it has been asked."""

    def follow(self, routers: Iterable[str]) -> None:
        """Count these routers from now on, and no others."""
        self._counts = {name: self._counts.get(name) for name in routers}
        self._update()

    def record(self, router: str, counts: Attainment) -> None:
        if router in self._counts:
            self._counts[router] = counts
            self._update()

    def _update(self) -> None:
        known = [each for each in self._counts.values() if each is not None]
        if len(known) < len(self._counts) or time.monotonic() < self._changed + _HELD_FOR:
            return
        met, requests = sum(each.met for each in known), sum(each.requests for each in known)
        percent = 100 * met // requests if requests else None  # rounded down, as 89.6% has not reached 90%
        if percent != self.percent:
            self.percent, self._changed = percent, time.monotonic()
            self._notify()
