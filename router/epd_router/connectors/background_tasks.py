"""Background tasks tidy up after a request. They must neither delay its response nor end with it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import zmq

from epd_router.errors import EngineFailure

# Each may hold a socket, and ZeroMQ allows a process 1023.
MAX_RUNNING = 512
LAST_CHANCE = 1.0

log = logging.getLogger(__name__)


class BackgroundTasks:
    """This runs a bounded number of them. Engines free everything by a timeout in the end, so one may be dropped."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Callable[[], Awaitable[None]], purpose: str) -> None:
        if len(self._running) >= MAX_RUNNING:
            log.warning("Did not try to %s: too many such calls are waiting", purpose)
            return
        task = asyncio.create_task(self._run(work, purpose))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def close(self) -> None:
        if self._running:
            _, late = await asyncio.wait(self._running, timeout=LAST_CHANCE)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _run(self, work: Callable[[], Awaitable[None]], purpose: str) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await work()
        except (TimeoutError, EngineFailure, zmq.ZMQError) as error:
            log.warning("Could not %s: %s", purpose, str(error) or "no response")
