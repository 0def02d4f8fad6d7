"""The health checker catches an engine that hangs while its `/health` stays 200, and ejects it until it works again.

Silence alone proves nothing: a long response that is not streamed is silent, and so is a request in a queue. So after
half of `stallTimeout` a silent engine is asked `/health_generate`, which only a running engine loop can answer. If the
other half passes without a sign, its pod is ejected and its silent calls fail.

A pod that leaves the endpoint registry is probed at once, and for as long as it has calls. It gets only a few seconds.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine

from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import EngineFailure
from epd_router.scheduling.filters import responds_alike
from epd_router.state.endpoints import EndpointRegistry

LONGEST_PAUSE = 10.0
LAST_CHANCE = 3.0
"""How long a pod that has left may take to answer a probe."""
_BETWEEN_PROBES = 1.0

log = logging.getLogger(__name__)


class HealthChecker:
    """This probes the pods that are silent or unreachable, each in one task at a time."""

    def __init__(self, client: EngineClient, endpoints: EndpointRegistry, stall_timeout: float) -> None:
        self._client, self._endpoints = client, endpoints
        self._half = stall_timeout / 2
        self._checking: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    async def watch(self) -> None:
        self._endpoints.on_leave.append(self._on_leave)
        try:
            while True:
                await asyncio.sleep(min(1.0, self._half / 5))
                self._client.close_idle()
                while self._client.unreachable:
                    self._start(self._check_unreachable, self._client.unreachable.pop())
                for engine in self._client.silent_since(time.monotonic() - self._half):
                    self._start(self._check_silent, engine)
        finally:
            self._endpoints.on_leave.remove(self._on_leave)
            for task in *self._checking.values(), *self._leaving:
                task.cancel()

    def _on_leave(self, name: str) -> None:
        engines = {engine for engine in self._endpoints.joined if engine.name == name}
        self._leaving.add(task := asyncio.create_task(self._check_leaving(engines)))
        task.add_done_callback(self._leaving.discard)

    async def _check_leaving(self, engines: set[Engine]) -> None:
        """Fail all calls if the server is frozen. If only its loop is silent, fail those that can go elsewhere.

        That loop may just be in a long step, so it gets two probes, and nothing is ended that it alone could finish.
        One probe that fails at once, as on a connection that was reset, proves nothing either.
        """
        endpoints, engine, silence = self._endpoints, next(iter(engines)), LAST_CHANCE * 2 / 3
        alive_at = time.monotonic()
        while engine not in endpoints.joined and self._client.has_call(engines):
            if runs := await self._loop_runs(engine, silence, LAST_CHANCE):
                await asyncio.sleep(_BETWEEN_PROBES)
                alive_at = time.monotonic()
                continue
            has_peer = any(_can_replace(one, engine) for one in endpoints.usable)
            is_over = time.monotonic() >= alive_at + LAST_CHANCE * 0.99
            if is_over and (runs is None or has_peer) and engine not in endpoints.joined:
                since = time.monotonic() - silence
                if ended := self._client.end_calls_if_silent(engines, since, only_movable=runs is not None):
                    log.warning("%s pod %s has left and is silent, so %d calls end", engine.role, engine.name, ended)
            await asyncio.sleep(_BETWEEN_PROBES / 10)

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
        return not await self._loop_runs(engine, self._half, self._half)

    async def _loop_runs(self, engine: Engine, for_the_loop: float, for_the_server: float) -> bool | None:
        """Probe the engine's loop. Return None if not even its server answers. A sleeping pod must not be asked."""
        try:
            async with asyncio.timeout(for_the_server):
                status, body = await self._client.probe(engine, f"/health_generate?timeout_s={for_the_loop:f}")
        except (TimeoutError, EngineFailure):
            return self._endpoints.is_asleep(engine.name) or None
        # A loop that rejects the probe, as it does while it drains, has answered too.
        return status == 200 or b'"probe_failed"' in body


def _can_replace(one: Engine, other: Engine) -> bool:
    return (one.role, one.fingerprint) == (other.role, other.fingerprint) and responds_alike(one, other)
