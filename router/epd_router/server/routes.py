"""What each route does. Nothing else of an engine can be reached."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from epd_connector.contracts.router_config import Fallback
from epd_router.api.audio import AudioRequest
from epd_router.api.completions import ChatRequest, CompletionRequest, TokenizeRequest
from epd_router.api.request import CHAT_PATH, COMPLETIONS_PATH, Call, InferenceRequest
from epd_router.api.request_json import Json, LongStrings
from epd_router.api.response_formats import JsonResponse
from epd_router.api.responses import NO_STORE, ResponsesRequest
from epd_router.api.streams import EventStream
from epd_router.cluster import Cluster
from epd_router.engine_client.client import MODELS_PATH
from epd_router.errors import ApiError, EngineFailure
from epd_router.flowcontrol import queue as holding
from epd_router.media.items import MediaLoader
from epd_router.pipeline.director import Pipeline
from epd_router.pipeline.failures import Failures
from epd_router.server.exchange import Exchange
from epd_router.state.encodings import Media

Serve = Callable[[Exchange], Awaitable[None]]

_JSON: dict[str, type[InferenceRequest]] = {
    CHAT_PATH: ChatRequest,
    COMPLETIONS_PATH: CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": TokenizeRequest,
}
_FORMS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_ONE_POD = "This would reach only one of the pods; list adapters in --lora-modules, in spec.engine.args"
_CANNOT_WORK = {"/v1/responses/": NO_STORE, "/v1/load_lora_adapter": _ONE_POD, "/v1/unload_lora_adapter": _ONE_POD}


class Routes:
    def __init__(self, cluster: Cluster, identifier: MediaLoader) -> None:
        self._cluster, self._identifier = cluster, identifier
        self._last_models: JsonResponse | None = None
        self.served: dict[str, tuple[str, Serve]] = {
            **{path: ("POST", partial(self._json, path, kind)) for path, kind in _JSON.items()},
            **{path: ("POST", partial(self._form, path)) for path in _FORMS},
            MODELS_PATH: ("GET", self._models),
        }

    async def refuse(self, exchange: Exchange) -> None:
        path = exchange.request.path
        reason = next((reason for start, reason in _CANNOT_WORK.items() if path.startswith(start)), None)
        served = ", ".join(f"{method} {path}" for path, (method, _) in self.served.items())
        raise ApiError.of(405 if path in self.served else 404, reason or f"This server has {served}")

    async def _json(self, path: str, kind: type[InferenceRequest], exchange: Exchange) -> None:
        exchange.check_length()
        # As vLLM does. A web page can send other types to any server without asking it first.
        if not exchange.request.headers.get("Content-Type", "").lower().startswith("application/json"):
            raise ApiError.of(400, "The Content-Type must be application/json")
        strings = LongStrings()
        prompt = kind(path, await strings.parse(await exchange.body(), exchange.share.take), strings)
        await self._answer(prompt, exchange)

    async def _form(self, path: str, exchange: Exchange) -> None:
        exchange.check_length()
        form = AudioRequest(path)
        await form.parse(exchange.request.headers.get("Content-Type", ""), await exchange.body())
        await self._answer(form, exchange)

    async def _answer(self, prompt: InferenceRequest, exchange: Exchange) -> None:
        headers, media = exchange.engine_headers(prompt.fields.get("request_id")), Media({})
        if prompt.parts:
            media = Media(await self._identifier.load(prompt.parts, prompt.media_scope, prompt.strings, exchange.share))

        def deliver(reply: JsonResponse | EventStream) -> Awaitable[None]:
            prompt.forget()
            media.forget_items()
            exchange.share.release()
            return exchange.deliver(reply)

        await Pipeline(self._cluster, prompt, media, headers, exchange.stats).run(deliver)

    async def _models(self, exchange: Exchange) -> None:
        """A client that polls this must not keep starting a pool, so an idle cluster repeats its last answer."""
        cluster = self._cluster
        failures = Failures(cluster.metrics, cluster.endpoints)
        while not (reply := await self._ask_for_models(exchange, failures)):
            if cluster.endpoints.is_joining:
                await cluster.endpoints.changed.wait()
                continue
            if not (hold := holding.hold_for(cluster, failures, {"decode"}, Fallback())):
                raise failures.no_engine()
            if reply := self._last_models:
                break
            await holding.wait(cluster, hold, 0, exchange.stats)
        self._last_models = reply
        await exchange.deliver(reply)

    async def _ask_for_models(self, exchange: Exchange, failures: Failures) -> JsonResponse | None:
        """Ask one engine, and then each that has a name which those before it lack, as during a rollout."""
        cluster, merged, names = self._cluster, None, set[str]()
        cards: dict[object, Json] = {}
        while servers := [
            one
            for one in failures.remaining()
            if one.role != "encoder" and not one.rank and (merged is None or one.description.names - names)
        ]:
            engine = min(servers, key=lambda one: (one.role != "decode", cluster.load.of(one)))
            try:
                merged = await cluster.client.ask(engine, Call(MODELS_PATH), exchange.engine_headers())
            except EngineFailure as failure:
                failures.add(engine, failure)
                continue
            names |= engine.description.names
            for card in msgspec.json.decode(merged.fields["data"], type=list[Json]):
                cards.setdefault(card.get("id"), card)
            merged.fields["data"] = msgspec.Raw(msgspec.json.encode(list(cards.values())))
        return merged
