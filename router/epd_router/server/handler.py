"""Every request of a client passes the same steps: the API key, the limits, and the record of what became of it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from epd_connector.contracts.router_config import Limits
from epd_router.errors import ApiError
from epd_router.flowcontrol.memory_limiter import MemoryLimiter, Reservation
from epd_router.flowcontrol.queue import Admission
from epd_router.server.api_keys import ApiKeys
from epd_router.server.exchange import FITS_THE_SOCKET, Exchange
from epd_router.telemetry.logs import log_request
from epd_router.telemetry.metrics import Metrics

QUIET = 2.0
_DRAIN_POLL = 0.01

Serve = Callable[[Exchange], Awaitable[None]]

log = logging.getLogger(__name__)


class RequestHandler:
    """This wraps each route in those steps, and turns its errors into responses."""

    def __init__(
        self, limits: Limits, keys: ApiKeys | None, admission: Admission, memory: MemoryLimiter, metrics: Metrics
    ) -> None:
        self._limits, self._keys, self._metrics = limits, keys, metrics
        self._admission, self._memory = admission, memory
        self._unfinished = 0
        """Admitted requests, and uploads."""
        self.stopping = asyncio.Event()

    async def drain(self, has_connections: Callable[[], bool]) -> None:
        """Return when no request is left, and none is likely to be on its way.

        From here on each response ends its connection, so a client that keeps one busy leaves it and loses nothing.
        """
        self.stopping.set()
        last_busy = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.request_timeout + QUIET):
                while self._unfinished or (has_connections() and time.monotonic() < last_busy + QUIET):
                    was_busy = self._unfinished
                    await asyncio.sleep(_DRAIN_POLL)
                    if was_busy:
                        last_busy = time.monotonic()

    async def handle(self, path: str, serve: Serve, request: web.Request) -> web.StreamResponse:
        """Serve one request. `path` is its label in the metrics and the log."""
        start = time.perf_counter()
        exchange = Exchange(
            request, Reservation(self._memory), self._admission, self._limits.max_body_size, self.stopping
        )
        try:
            if self._keys:
                self._keys.check(request.headers.get("Authorization", ""))
            await self._within_limits(serve, exchange)
        except ApiError as error:
            await exchange.fail(error.with_traceback(None))
        except ConnectionError:
            log.debug("A client left")
        except Exception:
            log.exception("A request to %s failed in the router", path)
            await exchange.fail(ApiError.of(500, "The router failed; its log says where"))
        finally:
            self._metrics.record(path, exchange.status, exchange.stats)
            seconds = round(time.perf_counter() - start, 4)
            log_request(id=exchange.id, path=path, status=exchange.status, seconds=seconds, **exchange.stats.summary())
        return exchange.response if exchange.response is not None else web.Response(status=500)

    async def _within_limits(self, serve: Serve, exchange: Exchange) -> None:
        self._admission.check()  # before the body is read
        timeout = self._limits.request_timeout
        self._unfinished += 1
        self._memory.holders[exchange.reservation] = exchange
        try:
            await exchange.run(_serve(serve, exchange), timeout)
        except TimeoutError:
            awaited = " or ".join(sorted(exchange.stats.awaited))
            what = f"No {awaited} pod became ready in" if awaited else "The request took more than"
            raise ApiError.of(504, f"{what} {timeout:g} s (router.limits.requestTimeout)") from None
        finally:
            self._memory.holders.pop(exchange.reservation, None)
            self._unfinished -= 1


async def _serve(serve: Serve, exchange: Exchange) -> None:
    """Serve the request. An engine's refusal can quote all of it, and must then be sent within the limits too."""
    try:
        if exchange.request.method != "POST":
            exchange.admit()
        return await serve(exchange)
    except ApiError as error:
        if len(error.body) <= FITS_THE_SOCKET or exchange.response is not None:
            raise
        status, body = error.status, error.body
    await exchange.send(status, body)  # out here, as the error's traceback holds the request
    return None
