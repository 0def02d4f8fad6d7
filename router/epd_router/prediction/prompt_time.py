"""These follow how much of the engines' time has lately gone to prompts, which is what slows their streams.

The past fades by the step, so that a slow model remembers for longer.
"""

import math

MOST_PROMPT_SHARE = 0.9
_STEPS_REMEMBERED = 800
_STEPS_OF_A_SURGE = 100
_DEVIATIONS_OF_A_SURGE = 2
_MOST_SURGE = _STEPS_REMEMBERED / _STEPS_OF_A_SURGE
_ACTIVE_FOR = 60_000.0


class PromptTime:
    """This is a sum of prompts' times that fades."""

    def __init__(self, steps: float = _STEPS_REMEMBERED) -> None:
        self._steps, self._sum, self._at = steps, 0.0, 0.0

    def add(self, duration: float, now: float, step: float) -> None:
        self._sum, self._at = duration + self._sum * math.exp((self._at - now) / (self._steps * step)), now

    def take_back(self, duration: float) -> None:
        """Forget so much, which a call that has ended early did not use."""
        self._sum = max(0.0, self._sum - duration)

    def share(self, now: float, step: float) -> float:
        """Return the sum as a share of the time that it remembers."""
        window = self._steps * step
        return self._sum * math.exp((self._at - now) / window) / window


class Surge:
    """This sees a burst begin, in the prompts of all engines together.

    One engine's share is too noisy to follow quickly. Until it caught up, streams would be left on prefill engines that
    are about to fill with prompts.
    """

    def __init__(self) -> None:
        self._usual, self._latest = PromptTime(), PromptTime(_STEPS_OF_A_SURGE)
        self._squares = PromptTime(_STEPS_OF_A_SURGE / 2)

    def add(self, duration: float, now: float, step: float) -> None:
        self._usual.add(duration, now, step)
        self._latest.add(duration, now, step)
        self._squares.add(duration * duration, now, step)

    def factor(self, now: float, step: float) -> float:
        """Return how many times more prompts come now than the shares say, beyond what chance explains."""
        deviation = math.sqrt(self._squares.share(now, step) / (2 * _STEPS_OF_A_SURGE * step))
        certain = self._latest.share(now, step) - _DEVIATIONS_OF_A_SURGE * deviation
        return min(_MOST_SURGE, max(1.0, certain / self._usual.share(now, step))) if certain > 0 else 1.0


class Priorities:
    """This follows the time that each priority's prompts take on all engines."""

    def __init__(self) -> None:
        self._times: dict[int, tuple[PromptTime, float, float]] = {}

    def add(self, priority: int, duration: float, now: float, step: float) -> None:
        time = self._times[priority][0] if priority in self._times else PromptTime()
        time.add(duration, now, step)
        self._times[priority] = time, step, now + _ACTIVE_FOR

    def has_below(self, priority: int, now: float) -> bool:
        return len(self._times) > 1 and any(other < priority and each[2] > now for other, each in self._times.items())

    def time_above(self, priority: int, now: float) -> float | None:
        """Return how many engines' time the higher priorities take, or None if they have had no request of late."""
        if len(self._times) == 1 and priority in self._times:
            return None
        above = [(time, step) for other, (time, step, until) in self._times.items() if other > priority and until > now]
        return sum(time.share(now, step) for time, step in above) if above else None
