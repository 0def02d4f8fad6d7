"""What every request passes: the key, the limits, and the record of what became of it."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from epd_connector.contracts.router_api import DEMAND_PATH, VERIFY_PATH
from epd_router.cluster import Cluster
from epd_router.errors import ApiError
from epd_router.flowcontrol.memory_limiter import MemoryLimiter, Reservation
from epd_router.monitors.demand import demand_of
from epd_router.monitors.verifier import Verifier
from epd_router.server.admission import Admission
from epd_router.server.api_keys import ApiKeys
from epd_router.server.exchange import FITS_THE_SOCKET, Exchange
from epd_router.server.routes import Routes, Serve
from epd_router.telemetry.logs import log_request

QUIET = 2.0
_DRAIN_POLL = 0.01

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(self, cluster: Cluster, routes: Routes, keys: ApiKeys | None, verifier: Verifier) -> None:
        self._cluster, self._routes, self._keys, self._verifier = cluster, routes, keys, verifier
        self._limits = cluster.config.limits
        self._budget = MemoryLimiter(self._limits.max_total_size)
        self._admission = Admission(self._limits.max_in_flight)
        self._unfinished = 0
        """Requests in flight, and uploads."""
        self._stopping = asyncio.Event()
        cluster.metrics.in_flight.set_function(lambda: len(self._admission.in_flight))
        cluster.metrics.held_bytes.set_function(lambda: self._budget.held)

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post(VERIFY_PATH, partial(self._tell_operator, self._verifier.verify))
        app.router.add_get(DEMAND_PATH, partial(self._tell_operator, partial(demand_of, self._cluster)))
        for path, (method, serve) in self._routes.served.items():
            app.router.add_route(method, path, partial(self._handle, path, serve))
        app.router.add_route("*", "/{path:.*}", partial(self._handle, "other", self._routes.refuse))
        return app

    def metrics_application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        return app

    async def drain(self, has_connections: Callable[[], bool]) -> None:
        """Return when no request is left, and none is likely to be on its way.

        Each answer now ends its connection, so a client that keeps one busy leaves it by itself and loses nothing.
        """
        self._stopping.set()
        last_busy = time.monotonic()
        while self._unfinished or (has_connections() and time.monotonic() < last_busy + QUIET):
            was_busy = self._unfinished
            await asyncio.sleep(_DRAIN_POLL)
            if was_busy:
                last_busy = time.monotonic()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._cluster.endpoints.is_listed and not self._stopping.is_set() else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._cluster.metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _tell_operator(self, answer: Callable[[], msgspec.Struct], request: web.Request) -> web.StreamResponse:
        if not self._cluster.endpoints.keyring.admits_operator(request.headers.get("Authorization", "")):
            return await self._handle("other", self._routes.refuse, request)
        return web.Response(body=msgspec.json.encode(answer()), content_type="application/json")

    async def _handle(self, path: str, serve: Serve, request: web.Request) -> web.StreamResponse:
        start = time.perf_counter()
        exchange = Exchange(
            request, Reservation(self._budget), self._admission, self._limits.max_body_size, self._stopping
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
            self._cluster.metrics.record(path, exchange.status, exchange.stats)
            seconds = round(time.perf_counter() - start, 4)
            log_request(id=exchange.id, path=path, status=exchange.status, seconds=seconds, **exchange.stats.summary())
        return exchange.response if exchange.response is not None else web.Response(status=500)

    async def _within_limits(self, serve: Serve, exchange: Exchange) -> None:
        self._admission.check()
        timeout = self._limits.request_timeout
        self._unfinished += 1
        self._budget.holders[exchange.share] = exchange
        try:
            await exchange.run(_answer(serve, exchange), timeout)
        except TimeoutError:
            awaited = " or ".join(sorted(exchange.stats.awaited))
            what = f"No {awaited} pod became ready in" if awaited else "The request took more than"
            raise ApiError.of(504, f"{what} {timeout:g} s (router.limits.requestTimeout)") from None
        finally:
            self._budget.holders.pop(exchange.share, None)
            self._unfinished -= 1


async def _answer(serve: Serve, exchange: Exchange) -> None:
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
