"""This module lets an API server finish its requests before vLLM stops the engine, within `--shutdown-timeout`.

vLLM drains only the engine's own queue, and only where one API server owns the engine. Several API servers, as with
data ranks, each drop their link to the engine at once. And whatever still waits for output when that link goes may
never hear of it: the request hangs, and the server waits for the request.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from epd_connector.contracts.failures import logger


class Drain:
    """This tracks one API server's requests, and holds its shutdown back until they have ended."""

    def __init__(self) -> None:
        self._deadlines: set[asyncio.Timeout] = set()
        self._drained = asyncio.Event()
        self._has_begun = False

    def precede_shutdown_of(self, engine_client: Any) -> None:
        """Wrap `shutdown`, which vLLM calls in a thread on SIGTERM, and again in the event loop as it exits."""
        shutdown, loop, loop_thread = engine_client.shutdown, asyncio.get_running_loop(), threading.current_thread()

        def drain_and_shut_down(timeout: float | None = None) -> None:
            if timeout is not None and threading.current_thread() is not loop_thread:
                deadline = time.monotonic() + timeout
                asyncio.run_coroutine_threadsafe(self._drain(timeout), loop).result()
                timeout = max(0.0, deadline - time.monotonic())
            shutdown(timeout=timeout)

        engine_client.shutdown = drain_and_shut_down

    async def run(self, request: Callable[[], Awaitable[None]]) -> bool:
        """Serve a request. Return False if it came during the drain, or outlasted it and was cancelled."""
        if self._has_begun:
            return False
        self._deadlines.add(deadline := asyncio.timeout(None))
        try:
            async with deadline:
                await request()
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadlines.remove(deadline)
            if self._has_begun and not self._deadlines:
                self._drained.set()
        return not deadline.expired()

    async def _drain(self, timeout: float) -> None:
        self._has_begun = True
        if self._deadlines:
            logger.info("Shutting down: draining %d requests, for at most %g s", len(self._deadlines), timeout)
            for deadline in self._deadlines:
                deadline.reschedule(asyncio.get_running_loop().time() + timeout)
            await self._drained.wait()
