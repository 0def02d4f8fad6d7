"""Makes an engine answer only its own cluster. vLLM's own API key leaves `/invocations` and other routes open."""

import hmac
from types import ModuleType

from epd_connector.contracts.engine_api import DRY_RUN_PATH, LOADED_PATH
from epd_connector.contracts.keys import ClusterKey
from epd_connector.vllm_adapter.aborts import ReportAborts
from epd_connector.vllm_adapter.asgi import App, Error, Message, Receive, Send

OPEN_PATHS = frozenset({"/health", "/metrics"})
_REFUSAL = Error(
    401, "UnauthorizedError", "This engine belongs to an EPDCluster; send requests to the cluster's Service"
)


class RequireClusterKey:
    """ASGI middleware, for `vllm serve --middleware epd_connector.RequireClusterKey`. It also reports aborts."""

    def __init__(self, app: App) -> None:
        self._app = ReportAborts(app)
        self._expected = f"Bearer {ClusterKey.from_environment().engine_token()}".encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            _router_routes().note_what_is_loaded(scope["app"].state)
            await self._app(scope, receive, send)
        elif scope["type"] == "http" and scope["path"] in (LOADED_PATH, DRY_RUN_PATH) and self._has_key(scope):
            await _router_routes().answer(scope, receive, send)
        elif scope["path"] in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await _REFUSAL.send_as_response(send)

    def _has_key(self, scope: Message) -> bool:
        return hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._expected)


def _router_routes() -> ModuleType:
    """Import them on first use, as they need vLLM and the check of the key does not."""
    from epd_connector.vllm_adapter import router_routes

    return router_routes
