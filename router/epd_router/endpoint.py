"""What every request passes: the key, the limits, and the record of what became of it."""

import asyncio
import logging
import time
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from epd_router.api_keys import ApiKeys
from epd_router.budget import Budget, Share
from epd_router.cluster import Cluster
from epd_router.errors import ApiError
from epd_router.exchange import Exchange
from epd_router.logs import log_request
from epd_router.routes import Routes, Serve

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(self, cluster: Cluster, routes: Routes, keys: ApiKeys | None) -> None:
        self._cluster, self._routes, self._keys = cluster, routes, keys
        self._limits = cluster.config.limits
        self._budget = Budget(self._limits.max_total_size)
        self._in_flight = 0
        self._draining = False
        self._idle = asyncio.Event()
        cluster.metrics.in_flight.set_function(lambda: self._in_flight)
        cluster.metrics.held_bytes.set_function(lambda: self._budget.held)

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        for path, (method, serve) in self._routes.served.items():
            app.router.add_route(method, path, partial(self._handle, path, serve))
        app.router.add_route("*", "/{path:.*}", partial(self._handle, "other", self._routes.refuse))
        return app

    async def drain(self) -> None:
        """Return when no request is left. Each has its own deadline."""
        self._draining = True
        if self._in_flight:
            self._idle.clear()
            await self._idle.wait()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._cluster.roster.listed and not self._draining else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._cluster.metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _handle(self, path: str, serve: Serve, request: web.Request) -> web.StreamResponse:
        start, exchange = time.perf_counter(), Exchange(request, Share(self._budget), self._limits.max_body_size)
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
            self._cluster.metrics.record(path, exchange.status, exchange.trace)
            seconds = round(time.perf_counter() - start, 4)
            log_request(id=exchange.id, path=path, status=exchange.status, seconds=seconds, **exchange.trace.summary())
        response = exchange.response if exchange.response is not None else web.Response(status=500)
        if self._draining:
            response.force_close()
        return response

    async def _within_limits(self, serve: Serve, exchange: Exchange) -> None:
        most, timeout = self._limits.max_in_flight, self._limits.request_timeout
        if self._in_flight >= most:
            raise ApiError.of(429, f"The router is serving {most} requests already (router.limits.maxInFlight)")
        self._in_flight += 1
        try:
            async with asyncio.timeout(timeout):
                await serve(exchange)
        except TimeoutError:
            raise ApiError.of(504, f"The request took more than {timeout:g} s (router.limits.requestTimeout)") from None
        finally:
            exchange.share.release()
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()
