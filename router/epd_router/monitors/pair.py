"""What is known of one link between two pods, and when that amounts to a failure.

A pair fails in two ways. It is *broken* when nothing gets through, not even a canary, and any transfer ends that. It
is *strained* when most real transfers fail, whatever canaries do, and only a time without such failures ends that.
"""

import math

from epd_connector.contracts.failures import Reason
from epd_router.engine_client.engine import Engine

IN_A_ROW = 3
WINDOW = 20
FEWEST_FAILURES = 5
SHORTEST_STRAIN = 5.0
"""Seconds. Requests that fail together in one moment are one blip."""
BRIEF_HOLD = 10.0
LONG_HOLD = 300.0
RELAPSE_WITHIN = 1800.0
# These come from the size, number or content of real requests, so a canary that passes says nothing about them.
BEYOND_CANARIES = frozenset(
    {Reason.EVICTED, Reason.LEASE_ENDED, Reason.BUFFER_FULL, Reason.TOO_LARGE, Reason.WRONG_PROMPT}
)
_MASK = (1 << WINDOW) - 1


class Pair:
    def __init__(self, producer: Engine, consumer: Engine) -> None:
        self.ends = producer, consumer
        """The data ranks that last failed, as each has ports of its own."""
        self.has_crossed = False
        self.in_doubt = False
        """Whether something has failed since bytes last crossed."""
        self.broken: str | None = None
        self._streak = 0
        self._failures = self._seen = 0
        """A bit for each of the last real transfers, and how many bits that is."""
        self._bad_since: float | None = None
        self._strain: str | None = None
        self._strained_at, self._eased_at = 0.0, -math.inf
        self._canaries_saw_it = self._relapsed = False

    def crossed(self) -> None:
        if self.broken and self.broken not in BEYOND_CANARIES:
            self._forget_requests()
        self.has_crossed, self.in_doubt, self.broken, self._streak = True, False, None, 0

    def request_passed(self) -> None:
        self._failures = self._failures << 1 & _MASK
        self._seen += self._seen < WINDOW

    def request_failed(self, reason: str, now: float) -> None:
        self.in_doubt = True
        self._streak += 1
        self._failures = (self._failures << 1 | 1) & _MASK
        self._seen += self._seen < WINDOW
        failures = self._failures.bit_count()
        # A strain begins at a half and lasts down to a quarter, so a share near either does not flap.
        if 4 * failures < self._seen:
            self._bad_since = None
        elif self._strain:
            self._strained_at = now
        elif self._bad_since is None:
            self._bad_since = now if failures >= FEWEST_FAILURES and 2 * failures >= self._seen else None
        elif now - self._bad_since >= SHORTEST_STRAIN:
            self._strain, self._strained_at = reason, now
            self._relapsed, self._canaries_saw_it = now - self._eased_at < RELAPSE_WITHIN, bool(self.broken)

    def canary_failed(self, reason: str) -> None:
        self.in_doubt = self._canaries_saw_it = True
        self._streak += 1
        if self._streak >= IN_A_ROW:
            self.broken = self.broken or reason

    def failure(self, now: float) -> str | None:
        """The reason, which does not follow each new failure."""
        if self._strain and now - self._strained_at >= (LONG_HOLD if self.in_doubt else self._hold()):
            self._strain, self._eased_at = None, -math.inf if self._canaries_saw_it else now
            self._forget_requests()
        return self.broken or self._strain

    def _hold(self) -> float:
        """Canaries that once passed for a cure, and were wrong, are not believed so soon again."""
        is_hidden = self._strain in BEYOND_CANARIES or (self._relapsed and not self._canaries_saw_it)
        return LONG_HOLD if is_hidden else BRIEF_HOLD

    def _forget_requests(self) -> None:
        self._failures, self._seen, self._bad_since = 0, 0, None
