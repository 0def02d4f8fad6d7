"""This module salts the caches of transcriptions and translations, for which vLLM's API has no `cache_salt`.

For a model with an encoder and a decoder, such as Whisper, vLLM keeps no cache and this changes nothing.
"""

from contextvars import ContextVar
from functools import partial
from typing import Any

from epd_connector.contracts.routes import SALT_HEADER
from epd_connector.vllm_adapter.api_server.asgi import App, Message, Receive, Send

_salt: ContextVar[str] = ContextVar("salt", default="")


class SaltPrompts:
    """This ASGI middleware puts the header's salt, which only the router can send, into the request's prompts."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            renderer = scope["app"].state.engine_client.renderer
            renderer.render_cmpl_async = partial(_render, renderer.render_cmpl_async)
        _salt.set(dict(scope.get("headers", ())).get(SALT_HEADER.encode(), b"").decode("latin-1"))
        await self._app(scope, receive, send)


def _render(render: Any, /, prompts: Any, *args: Any, **kwargs: Any) -> Any:
    """`cache_salt` covers the KV cache. The sound is decoded already, so its options only go into its hash."""
    if salt := _salt.get():
        prompts = [each | {"cache_salt": salt, "media_io_kwargs": {"audio": {"epd_salt": salt}}} for each in prompts]
    return render(prompts, *args, **kwargs)
