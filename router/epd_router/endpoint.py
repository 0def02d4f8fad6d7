"""The routes, and the limits that every request passes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from epd_router.chat import Chat
from epd_router.encodings import Media
from epd_router.errors import ApiError, EngineFailure
from epd_router.exchange import Exchange
from epd_router.failures import Failures
from epd_router.media.items import Identifier
from epd_router.pipeline import Cluster, Pipeline

MODELS_PATH = "/v1/models"

Serve = Callable[[Exchange], Awaitable[None]]

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(self, cluster: Cluster, identifier: Identifier) -> None:
        self._cluster = cluster
        self._limits = cluster.config.limits
        self._identifier = identifier
        self._routes: dict[str, tuple[str, Serve]] = {
            Chat.path: ("POST", self._chat),
            MODELS_PATH: ("GET", self._models),
        }
        self._in_flight = 0
        self._draining = False
        self._idle = asyncio.Event()
        cluster.metrics.in_flight.set_function(lambda: self._in_flight)

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        for path, (method, serve) in self._routes.items():
            app.router.add_route(method, path, partial(self._handle, path, serve))
        app.router.add_route("*", "/{path:.*}", self._unlisted)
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

    async def _unlisted(self, request: web.Request) -> web.StreamResponse:
        exchange = Exchange(request)
        served = " and ".join(f"{method} {path}" for path, (method, _) in self._routes.items())
        await exchange.fail(ApiError.of(405 if request.path in self._routes else 404, f"This server has {served}"))
        return exchange.response

    async def _handle(self, path: str, serve: Serve, request: web.Request) -> web.StreamResponse:
        exchange = Exchange(request)
        try:
            await self._within_limits(serve, exchange)
        except ApiError as error:
            await exchange.fail(error)
        except RecursionError:
            await exchange.fail(ApiError.of(400, "The body is nested too deeply"))
        except ConnectionError:
            log.debug("A client left")
        except Exception:
            log.exception("A request to %s failed in the router", path)
            await exchange.fail(ApiError.of(500, "The router failed; its log says where"))
        finally:
            self._cluster.metrics.record(path, exchange.status, exchange.trace)
        if self._draining:
            exchange.response.force_close()
        return exchange.response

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
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def _chat(self, exchange: Exchange) -> None:
        chat = Chat(await exchange.body(self._limits.max_body_size))
        media = Media(await self._identifier.identify(chat.parts, chat.media_scope))
        await Pipeline(self._cluster, chat, media, exchange.engine_headers, exchange.trace).run(exchange.deliver)

    async def _models(self, exchange: Exchange) -> None:
        failures = Failures(self._cluster.metrics)
        servers = [engine for engine in self._cluster.roster.engines() if engine.role != "encoder"]
        for engine in sorted(servers, key=lambda one: (one.role != "decode", self._cluster.load.of(one))):
            try:
                reply = await self._cluster.client.ask(engine, MODELS_PATH, None, exchange.engine_headers)
            except EngineFailure as failure:
                failures.add(engine, failure)
            else:
                return await exchange.deliver(reply)
        raise failures.no_engine()
