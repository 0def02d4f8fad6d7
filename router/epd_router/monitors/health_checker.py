"""The health checker catches an engine that hangs while its `/health` stays 200, and ejects it until it works again.

Silence alone proves nothing: a long response that is not streamed is silent, and so is a request in a queue. So after
half of `stallTimeout` a silent engine is asked `/health_generate`, which only a running engine loop can answer. If the
other half passes without a sign, its pod is ejected and its silent calls fail.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine

from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import EngineFailure
from epd_router.state.endpoints import EndpointRegistry

LONGEST_PAUSE = 10.0

log = logging.getLogger(__name__)


class HealthChecker:
    """This probes the pods that are silent or unreachable, each in one task at a time."""

    def __init__(self, client: EngineClient, endpoints: EndpointRegistry, stall_timeout: float) -> None:
        self._client, self._endpoints = client, endpoints
        self._half = stall_timeout / 2
        self._checking: dict[str, asyncio.Task[None]] = {}

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(min(1.0, self._half / 5))
                self._client.close_idle()
                while self._client.unreachable:
                    self._start(self._check_unreachable, self._client.unreachable.pop())
                for engine in self._client.silent_since(time.monotonic() - self._half):
                    self._start(self._check_silent, engine)
        finally:
            for task in self._checking.values():
                task.cancel()

    def _start(self, check: Callable[[Engine], Coroutine[None, None, None]], engine: Engine) -> None:
        if engine.name not in self._checking:
            task = self._checking[engine.name] = asyncio.create_task(check(engine))
            task.add_done_callback(lambda _: self._checking.pop(engine.name))

    async def _check_silent(self, engine: Engine) -> None:
        start = time.monotonic()
        is_hung = await self._is_hung(engine)
        await asyncio.sleep(start + self._half - time.monotonic())
        if is_hung and not self._endpoints.is_asleep(engine.name) and self._has_call(engine, silent_since=start):
            await self._eject_until_it_runs(engine)

    async def _check_unreachable(self, engine: Engine) -> None:
        """Keep new requests away during the probe. One lost connection is too little to end the others for."""
        self._endpoints.eject(engine.name)
        try:
            is_hung = await self._is_hung(engine)
        finally:
            self._endpoints.uneject(engine.name)
        if is_hung:
            await self._eject_until_it_runs(engine)

    async def _eject_until_it_runs(self, engine: Engine) -> None:
        log.warning("%s pod %s has stalled, and is ejected", engine.role, engine.name)
        self._endpoints.eject(engine.name)
        try:
            while self._endpoints.has_pod(engine.name) or self._has_call(engine, silent_since=math.inf):
                self._client.end_silent_calls(engine.name, time.monotonic() - self._half)
                await asyncio.sleep(min(LONGEST_PAUSE, 2 * self._half))
                if not await self._is_hung(engine):
                    log.info("%s pod %s is used again", engine.role, engine.name)
                    return
        finally:
            self._endpoints.uneject(engine.name)

    def _has_call(self, engine: Engine, silent_since: float) -> bool:
        return any(one.name == engine.name for one in self._client.silent_since(silent_since))

    async def _is_hung(self, engine: Engine) -> bool:
        """Probe the engine's loop. A sleeping pod must not be asked, and does not count as hung."""
        try:
            async with asyncio.timeout(self._half):
                status, body = await self._client.probe(engine, f"/health_generate?timeout_s={self._half:f}")
        except (TimeoutError, EngineFailure):
            return not self._endpoints.is_asleep(engine.name)
        # A loop that rejects the probe, as it does while it drains, has answered too.
        return status != 200 and b'"probe_failed"' not in body
