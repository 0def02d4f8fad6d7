"""Decides when each cluster is reconciled: never twice at once, once for a burst of events, and again on failure."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

_CONCURRENCY = 8
_LONGEST_RETRY = 10

log = logging.getLogger(__name__)


class Key(NamedTuple):
    """Names one EPDCluster."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Retry(Exception):
    """Signals a failure that is understood, and so is logged without a traceback."""


class WorkQueue:
    """Holds one task and one flag for each cluster, however many events arrive.

    `reconcile` gets the seconds since the cluster's last event, or 0 if an event asked for it, and returns whether the
    cluster still exists. It runs again after `resync` seconds, to catch what no event announces.
    """

    def __init__(
        self, reconcile: Callable[[Key, float], Awaitable[bool]], *, first_retry: float = 0.25, resync: float = 10
    ) -> None:
        self._reconcile = reconcile
        self._slots = asyncio.Semaphore(_CONCURRENCY)
        self._last_turn = 0.0
        self._first_retry, self._resync = first_retry, resync
        self._changed: dict[Key, asyncio.Event] = {}
        self._tasks: dict[Key, asyncio.Task[None]] = {}
        self._is_closed = False

    def add(self, key: Key) -> None:
        """Ask for a reconcile. A closed queue ignores it, since another replica may lead by then."""
        if self._is_closed:
            return
        if key not in self._tasks:
            self._changed[key] = asyncio.Event()
            self._tasks[key] = asyncio.create_task(self._work(key, self._changed[key]))
        self._changed[key].set()

    async def aclose(self) -> None:
        self._is_closed = True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _work(self, key: Key, changed: asyncio.Event) -> None:
        retry, last_event = self._first_retry, 0.0
        while True:
            try:
                async with self._slots:
                    now = time.monotonic()
                    last_event = now if changed.is_set() else last_event
                    changed.clear()
                    exists = await self._reconcile(key, now - last_event)
            except Exception as error:
                log.warning("%s: %s; trying again in %gs", key, error, retry, exc_info=not isinstance(error, Retry))
                pause, retry = retry, min(2 * retry, _LONGEST_RETRY)
            else:
                if not exists and not changed.is_set():
                    del self._tasks[key], self._changed[key]
                    return
                pause, retry = self._resync, self._first_retry
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await changed.wait()
            if not changed.is_set() and pause >= self._resync:  # an earlier retry is as urgent as its event was
                await self._wait_for_a_turn(changed)

    async def _wait_for_a_turn(self, changed: asyncio.Event) -> None:
        """Spread the resyncs over the period, so that a reconcile that an event asks for finds a free slot."""
        now = asyncio.get_running_loop().time()
        self._last_turn = turn = max(now, self._last_turn + self._resync / (2 * len(self._tasks)))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(turn):
                await changed.wait()
