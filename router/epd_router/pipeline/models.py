"""The list of models is the one response that the router puts together from several engines'."""

import msgspec

from epd_connector.contracts.router_config import Fallback
from epd_router.api.request import Call, InferenceRequest
from epd_router.api.request_json import Json, LongStrings
from epd_router.engine_client.client import MODELS_PATH, EngineClient
from epd_router.errors import EngineFailure
from epd_router.flowcontrol.queue import FOR_A_DESCRIPTION, Queue
from epd_router.pipeline.context import RequestContext
from epd_router.pipeline.placement import Placement
from epd_router.scheduling.types import UNSPLIT
from epd_router.state.encodings import Media
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.in_flight import InFlight
from epd_router.telemetry.request_stats import RequestStats


class ModelLister:
    """This serves `/v1/models`. A client that polls it must not keep starting a pool, so the last list is kept."""

    def __init__(
        self, endpoints: EndpointRegistry, queue: Queue, placement: Placement, client: EngineClient, in_flight: InFlight
    ) -> None:
        self._endpoints, self._queue, self._placement = endpoints, queue, placement
        self._client, self._in_flight = client, in_flight
        self._last: bytes | None = None

    async def list_models(self, headers: str, stats: RequestStats) -> bytes:
        request = InferenceRequest(MODELS_PATH, {}, LongStrings())
        context = RequestContext(request, Media({}), headers, stats=stats, stages=UNSPLIT)
        while not (body := await self._ask_engines(context)):
            if self._endpoints.is_joining:
                wait = FOR_A_DESCRIPTION
            else:
                wait = self._placement.wait_or_refuse(context, Fallback())
                if self._last:
                    return self._last
            await self._queue.wait(wait, 0, stats)
        self._last = body
        return body

    async def _ask_engines(self, context: RequestContext) -> bytes | None:
        """Ask one engine, and then each that has a name which those before it lack, as during a rollout."""
        merged, names, cards = None, set[str](), dict[object, Json]()
        while engines := [
            one
            for one in self._placement.remaining(context)
            if one.role != "encoder" and not one.rank and (merged is None or one.description.names - names)
        ]:
            engine = min(engines, key=lambda one: (one.role != "decode", self._in_flight.by_engine.get(one, 0)))
            try:
                with self._in_flight.on(engine):
                    merged = await self._client.call(engine, Call(MODELS_PATH), context.headers)
            except EngineFailure as failure:
                self._placement.add_failure(context, engine, failure)
                continue
            names |= engine.description.names
            for card in msgspec.json.decode(merged.fields["data"], type=list[Json]):
                cards.setdefault(card.get("id"), card)
            merged.fields["data"] = msgspec.Raw(msgspec.json.encode(list(cards.values())))
        return merged.for_client() if merged else None
