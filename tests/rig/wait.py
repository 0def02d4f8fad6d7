"""Waiting for a condition, with a bound."""

import asyncio
import time

POLL = 0.01


def _pauses(what, timeout):
    """Short pauses at first and longer ones later, so that a slow condition costs the two cores little."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        yield min(1.0, POLL + waited / 20)
    raise AssertionError(f"waited {timeout:g} s for {what}")


def until(condition, what, timeout=30):
    """Return the first truthy value of `condition()`."""
    pauses = _pauses(what, timeout)
    while not (value := condition()):
        time.sleep(next(pauses))
    return value


async def eventually(condition, what, timeout=30):
    """`until`, for tests that run an event loop."""
    pauses = _pauses(what, timeout)
    while not (value := condition()):  # noqa: ASYNC110 (the condition is another process's)
        await asyncio.sleep(next(pauses))
    return value
