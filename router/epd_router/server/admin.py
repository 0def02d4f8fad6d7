"""The admin routes are for the kubelet, Prometheus and the operator. They need no API key and count for no limit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from epd_connector.contracts.labels import Role
from epd_connector.contracts.routes import DEMAND_PATH, VERIFY_PATH, Demand
from epd_router.engine_client.keyring import Keyring
from epd_router.monitors.verifier import Verifier
from epd_router.state.in_flight import InFlight
from epd_router.telemetry.metrics import Metrics


@dataclass(frozen=True)
class AdminRoutes:
    """This serves the probes, the metrics and the operator's two questions."""

    _is_ready: Callable[[], bool]
    _metrics: Metrics
    _keyring: Keyring
    _verifier: Verifier
    _in_flight: InFlight
    _roles: frozenset[Role]

    def add_to(self, router: web.UrlDispatcher, unknown: Handler) -> None:
        """Add the routes. To anyone without the operator's token, the operator's are `unknown`."""
        router.add_get("/health", self._health)
        router.add_get("/ready", self._ready)
        router.add_get("/metrics", self.metrics)
        router.add_post(VERIFY_PATH, partial(self._tell_operator, self._verifier.verify, unknown))
        router.add_get(DEMAND_PATH, partial(self._tell_operator, self._demand, unknown))

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._is_ready() else 503)

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _tell_operator(
        self, tell: Callable[[], msgspec.Struct], unknown: Handler, request: web.Request
    ) -> web.StreamResponse:
        if not self._keyring.admits_operator(request.headers.get("Authorization", "")):
            return await unknown(request)
        return web.Response(body=msgspec.json.encode(tell()), content_type="application/json")

    def _demand(self) -> Demand:
        return Demand({role: self._in_flight.of_pool(role) for role in sorted(self._roles)}, self._in_flight.by_pod())
