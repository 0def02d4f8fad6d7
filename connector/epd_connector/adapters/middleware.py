"""Makes an engine answer only its own cluster. vLLM's own API key leaves `/invocations` and other routes open."""

import hmac
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

from epd_connector.engine_api import DRY_RUN_PATH, LOADED_PATH
from epd_connector.keys import ClusterKey

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

OPEN_PATHS = frozenset({"/health", "/metrics"})
_REFUSAL = msgspec.json.encode(
    {
        "error": {
            "message": "This engine belongs to an EPDCluster; send requests to the cluster's Service",
            "type": "UnauthorizedError",
            "param": None,
            "code": 401,
        }
    }
)


class RequireClusterKey:
    """ASGI middleware, for `vllm serve --middleware epd_connector.RequireClusterKey`."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._expected = f"Bearer {ClusterKey.from_environment().engine_token()}".encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] in (LOADED_PATH, DRY_RUN_PATH) and self._has_key(scope):
            from epd_connector.adapters.router_routes import answer  # it needs vLLM, and the check of the key does not

            await answer(scope, receive, send)
        elif scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_REFUSAL))]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _has_key(self, scope: Message) -> bool:
        return hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._expected)
