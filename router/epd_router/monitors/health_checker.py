"""Catches an engine that hangs while its `/health` stays 200, and leaves it out until it works again.

Silence alone proves nothing: a long answer that is not streamed is silent, and so is a request in a queue. So a silent
engine is asked `/health_generate`, which only a running engine loop can answer.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from http import HTTPStatus

from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.connection import Connection
from epd_router.engine_client.engine import Engine
from epd_router.errors import EngineFailure
from epd_router.state.endpoints import EndpointRegistry

LONGEST_PAUSE = 10.0

log = logging.getLogger(__name__)


class HealthChecker:
    def __init__(self, client: EngineClient, endpoints: EndpointRegistry, timeout: float) -> None:
        self._client, self._roster = client, endpoints
        self._half = timeout / 2
        self._examining: dict[str, asyncio.Task[None]] = {}

    async def watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(min(1.0, self._half / 5))
                self._client.close_idle()
                while self._client.silent:
                    self._examine(engine := self._client.silent.pop(), self._judge_unreachable(engine))
                limit = time.monotonic() - self._half
                quiet = {one for call, one in self._client.busy.items() if call.is_waiting and call.since < limit}
                for engine in quiet:
                    self._examine(engine, self._judge(engine))
        finally:
            for task in self._examining.values():
                task.cancel()

    def _examine(self, engine: Engine, how: Coroutine[None, None, None]) -> None:
        if engine.name in self._examining:
            how.close()
            return
        task = self._examining[engine.name] = asyncio.create_task(how)
        task.add_done_callback(lambda _: self._examining.pop(engine.name))

    async def _judge(self, engine: Engine) -> None:
        start = time.monotonic()
        runs = await self._runs(engine)
        await asyncio.sleep(start + self._half - time.monotonic())
        if runs or engine.name in self._roster.asleep:
            return
        if any(call.since < start for call in self._waiting_for(engine)):
            await self._leave_out(engine)

    async def _judge_unreachable(self, engine: Engine) -> None:
        """One lost connection keeps new requests away, but is too little to end the others for."""
        self._roster.leave_out(engine.name)
        try:
            runs = await self._runs(engine)
        finally:
            self._roster.take_back(engine.name)
        if runs is False:
            await self._leave_out(engine)

    async def _leave_out(self, engine: Engine) -> None:
        log.warning("%s pod %s has stalled, and is left out", engine.role, engine.name)
        self._roster.leave_out(engine.name)
        try:
            while self._roster.has_pod(engine.name) or self._waiting_for(engine):
                self._end_silent_calls(engine)
                await asyncio.sleep(min(LONGEST_PAUSE, 2 * self._half))
                # A server without that route cannot prove itself, and gets another chance.
                if await self._runs(engine) is not False:
                    log.info("%s pod %s is used again", engine.role, engine.name)
                    return
        finally:
            self._roster.take_back(engine.name)

    def _end_silent_calls(self, engine: Engine) -> None:
        """A stream that still flows is on a data rank that works."""
        limit = time.monotonic() - self._half
        for call in self._waiting_for(engine):
            if call.since < limit or not call.status:
                call.close("stalled")

    def _waiting_for(self, engine: Engine) -> list[Connection]:
        return [call for call, one in self._client.busy.items() if one.name == engine.name and call.is_waiting]

    async def _runs(self, engine: Engine) -> bool | None:
        """None if the server lacks the route, or must not be asked."""
        try:
            async with asyncio.timeout(self._half):
                status, body = await self._client.get(engine, f"/health_generate?timeout_s={self._half:f}")
        except (TimeoutError, EngineFailure):
            return None if engine.name in self._roster.asleep else False
        # A loop that rejects the probe, as it does while it drains, has answered too.
        return None if status == HTTPStatus.NOT_FOUND else status == HTTPStatus.OK or b'"probe_failed"' in body
