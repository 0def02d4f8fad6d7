"""This module salts the caches of transcriptions and translations, for which vLLM's API has no `cache_salt`."""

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
            engine_client = scope["app"].state.engine_client
            engine_client.generate = partial(_generate, engine_client.generate)
            engine_client.renderer.render_cmpl_async = partial(_render, engine_client.renderer.render_cmpl_async)
        _salt.set(dict(scope.get("headers", ())).get(SALT_HEADER.encode(), b"").decode("latin-1"))
        await self._app(scope, receive, send)


def _render(render: Any, /, prompts: Any, *args: Any, **kwargs: Any) -> Any:
    return render([*map(_salted, prompts)] if _salt.get() else prompts, *args, **kwargs)


def _generate(generate: Any, /, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    """The prompt that detects a language comes here without having been rendered."""
    return generate(_salted(prompt) if _salt.get() and "type" not in prompt else prompt, *args, **kwargs)


def _salted(prompt: dict[str, Any]) -> dict[str, Any]:
    """`cache_salt` covers the KV cache. The sound is decoded already, so its options only go into its hash."""
    if "encoder_prompt" in prompt:
        return prompt | {"encoder_prompt": _salted(prompt["encoder_prompt"])}
    return prompt | {"cache_salt": _salt.get(), "media_io_kwargs": {"audio": {"epd_salt": _salt.get()}}}
