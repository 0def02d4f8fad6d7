"""This writes what the router has learned of the engines' speeds to its log, from which `epd plan` can read it."""

import asyncio

from epd_router.state.ledgers import Ledgers
from epd_router.telemetry.logs import log_timings

PERIOD = 60


async def report_timings(ledgers: Ledgers) -> None:
    """Write a line each minute in which something was learned, and a last one when the router stops."""
    calls = 0
    while True:
        try:
            await asyncio.sleep(PERIOD)
        finally:
            if (timings := ledgers.timings()) and timings.calls > calls:
                calls = timings.calls
                log_timings(timings)
