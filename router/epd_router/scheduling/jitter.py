"""Jitter spreads a burst over a moment, so that routers hear of each other's choices in between.

Routers that place long prompts at the same instant all see the same free engine. One then puts a prompt on it while
another puts a stream there.
"""

import math

HEARD_WITHIN = 10.0
"""About how many milliseconds it takes a router's peers to hear of its call."""
_LONGEST = 20 * HEARD_WITHIN


class Jitter:
    """This sees a burst in the arrivals at one router, which gets its share of it."""

    def __init__(self) -> None:
        self._until, self._pause = -math.inf, 0.0

    def longest_pause(self, work: float, now: float) -> float:
        """Return the most that a request should wait, which is not 0 only just after a long prompt has arrived."""
        pause = self._pause if now < self._until else 0.0
        if work > _LONGEST / 2:
            self._until, self._pause = now + HEARD_WITHIN / 2, max(pause, min(_LONGEST, work))
        return pause
