"""Takes one request through encode, prefill and decode.

An attempt chooses its engines and calls them in turn. A failure before the first token rules something out, an engine
or the use of metadata, and the next attempt works with what is left. So attempts are finite.
"""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

from epd_connector.handoff import read_report
from epd_router.chat import EC_PARAMS, KV_PARAMS, Chat
from epd_router.encodings import Encoding, Media
from epd_router.engines import EngineClient
from epd_router.errors import ApiError, EngineFailure
from epd_router.failures import Failures, unavailable
from epd_router.handoffs.connectors import Connectors
from epd_router.handoffs.delivery import Delivery
from epd_router.handoffs.pages import Pages
from epd_router.media.parts import Json, Part
from epd_router.metrics import Metrics
from epd_router.placement import Lineup, Load, by_affinity, forbidden, lineups
from epd_router.pods import Engine, Roster
from epd_router.replies import Stream, Whole
from epd_router.settings import Config, Stage
from epd_router.tasks import together
from epd_router.trace import Trace

_LABEL = re.compile(r"[a-z_]{1,32}")


@dataclass(frozen=True)
class Cluster:
    """What all requests share."""

    config: Config
    roster: Roster
    load: Load
    client: EngineClient
    metrics: Metrics
    connectors: Connectors


class Pipeline:
    def __init__(self, cluster: Cluster, chat: Chat, media: Media, headers: Mapping[str, str], trace: Trace) -> None:
        self._cluster = cluster
        self._chat = chat
        self._media = media
        self._headers = headers
        self._trace = trace
        self._failures = Failures(cluster.metrics)
        self._stages = _stages(cluster.config, chat)
        self._items_lost = False
        if chat.parts and "encode" not in self._stages:
            trace.encode = "local"
        if "prefill" not in self._stages:
            trace.prefill = "local"

    async def run(self, deliver: Callable[[Whole | Stream], Awaitable[None]]) -> None:
        """Call `deliver` once, with an answer that has begun, or raise ApiError."""
        delivery: Delivery | None = None
        try:
            while True:
                self._trace.start_attempt()
                lineup = self._choose()
                if delivery and not delivery.suits(lineup):
                    delivery.release()
                    delivery = None
                delivery = delivery or self._cluster.connectors.delivery(self._media, lineup)
                async with AsyncExitStack() as held:
                    if (reply := await self._attempt(lineup, delivery, held)) is not None:
                        return await deliver(reply)
        finally:
            if delivery:
                delivery.release()

    def _choose(self) -> Lineup:
        cluster = self._cluster
        fallback = cluster.config.fallback
        choices = lineups(self._failures.remaining(cluster.roster.engines()), self._stages, cluster.load)
        if lineup := next((one for one in choices if not forbidden(one, fallback)), None):
            return lineup
        if choices and (stage := forbidden(choices[0], fallback)):
            raise self._failures.no_fallback(stage)
        raise self._failures.no_engine() if fallback.decode else self._failures.no_fallback("decode")

    async def _attempt(self, lineup: Lineup, delivery: Delivery, held: AsyncExitStack) -> Whole | Stream | None:
        # Counted from now, so that requests which arrive together do not all pick the same idle engines.
        held.enter_context(self._cluster.load.on(lineup.server))
        held.enter_context(self._cluster.load.on(lineup.inbox))
        with self._cluster.load.on(lineup.prefill):
            await self._encode(lineup, delivery)
            for stage in lineup.missing:
                if stage != "encode":
                    self._trace.fallbacks[stage] = self._failures.reason(stage)
            try:
                pages = await self._prefill(lineup.prefill, lineup.server, delivery) if lineup.prefill else None
            except EngineFailure as failure:
                self._recover(lineup.reader, delivery, failure)
                return None
        try:
            return await self._decode(lineup.server, delivery, pages, held)
        except EngineFailure as failure:
            if pages and pages.are_needed and failure.reason == "engine_error":
                self._failures.add_lost_pages(lineup.reader, lineup.server, self._cluster.roster.engines())
            else:
                self._recover(lineup.server, delivery, failure)
            return None

    async def _encode(self, lineup: Lineup, delivery: Delivery) -> None:
        if "encode" not in self._stages:
            return
        may_fall_back = self._cluster.config.fallback.encode
        if self._items_lost and may_fall_back:
            self._trace.fallbacks["encode"] = "item_lost"
            return
        if delivery.possible and lineup.encoders and (wanted := self._media.unencoded()):
            with self._trace.timing("encode"):
                await together(self._encode_item(item_id, part, lineup, delivery) for item_id, part in wanted.items())
        if self._media.is_encoded:
            self._trace.encode = "remote"
            return
        reason = self._failures.reason("encode") if delivery.possible else "no_consumer"
        if not may_fall_back:
            raise unavailable("encode", reason)
        self._trace.fallbacks["encode"] = reason

    async def _encode_item(self, item_id: str, part: Part, lineup: Lineup, delivery: Delivery) -> None:
        for encoder in (in_order := by_affinity(item_id, lineup.encoders)):
            if self._failures.rules_out(encoder):
                continue
            body = self._chat.for_encoder(self._media.with_bytes(part))
            others = [other for other in in_order if other != encoder and not self._failures.rules_out(other)]
            body |= _transfer_fields(delivery.for_encoder(part, others), {})
            try:
                reply = await self._cluster.client.ask(encoder, self._chat.path, body, self._headers)
                if not reply.ec_params or not all(map(delivery.is_handed_over, reply.ec_params.values())):
                    raise EngineFailure("no_handoff")
            except EngineFailure as failure:
                self._failures.add(encoder, failure)
            else:
                self._media.encodings[item_id] = Encoding.read(part.modality, reply.ec_params)
                return

    async def _prefill(self, engine: Engine, decode: Engine, delivery: Delivery) -> Pages:
        body = self._chat.for_prefill(delivery.write)
        body |= _transfer_fields(delivery.for_consumer(engine, report=True), {"do_remote_decode": True})
        headers = {**self._headers, **delivery.headers(engine)}
        with self._trace.timing("prefill"):
            reply = await self._cluster.client.ask(engine, self._chat.path, body, headers)
        delivery.answered(engine)
        pages = self._cluster.connectors.pages(reply.kv_params, decode)
        self._trace.prefill = "remote"
        self._note_reports(reply)
        return pages

    async def _decode(
        self, engine: Engine, delivery: Delivery, pages: Pages | None, held: AsyncExitStack
    ) -> Whole | Stream:
        report = not self._chat.may_stream
        body = self._chat.for_decode(delivery.write)
        kv_params = pages.for_decode(report=report) if pages else {}
        body |= _transfer_fields(delivery.for_consumer(engine, report=report), kv_params)
        headers = {**self._headers, **delivery.headers(engine)}
        try:
            with self._trace.timing("decode"):
                call = self._cluster.client.open(engine, self._chat.path, body, headers)
                reply = await held.enter_async_context(call)
        except BaseException as error:
            if pages:
                pages.release(may_be_reading=not _is_over(error))
            raise
        delivery.answered(engine)
        if isinstance(reply, Whole):
            self._note_reports(reply)
        if pages and "prefill" in self._trace.fallbacks:
            pages.release(may_be_reading=False)
        return reply

    def _recover(self, engine: Engine, delivery: Delivery, failure: EngineFailure) -> None:
        # vLLM reports an item that it could neither fetch nor compute as a plain internal error.
        if not (failure.reason == "engine_error" and delivery.is_needed_by(engine)):
            self._failures.add(engine, failure)
        elif not self._items_lost:
            self._items_lost = True
            delivery.release()
        else:
            raise unavailable("encode", "item_lost")

    def _note_reports(self, reply: Whole) -> None:
        if embeddings := read_report(reply.ec_params):
            # The first consumer is the one that waited for them.
            is_first = self._trace.transfers.setdefault("embeddings", embeddings) is embeddings
            if is_first and embeddings.complete and "encode" in self._trace.fallbacks:
                del self._trace.fallbacks["encode"]
                self._trace.encode = "cached"  # no encoder offered the items, and yet nobody computed them
            self._note_recomputation("encode", embeddings.failure)
        if kv := read_report(reply.kv_params):
            self._trace.transfers["kv"] = kv
            self._note_recomputation("prefill", kv.failure)

    def _note_recomputation(self, stage: Stage, reason: str | None) -> None:
        if reason:
            self._trace.fallbacks.setdefault(stage, reason if _LABEL.fullmatch(reason) else "recomputed")


def _stages(config: Config, chat: Chat) -> set[Stage]:
    """The stages that should each have an engine of their own."""
    stages: set[Stage] = {"decode"}
    if not chat.indivisible:
        if chat.parts and "encoder" in config.roles:
            stages.add("encode")
        if "prefill" in config.roles:
            stages.add("prefill")
    return stages


def _transfer_fields(ec_params: Json, kv_params: Json) -> Json:
    return {name: params for name, params in ((EC_PARAMS, ec_params), (KV_PARAMS, kv_params)) if params}


def _is_over(error: BaseException) -> bool:
    """Whether the engine is known to be doing nothing for the call that ended with this."""
    if isinstance(error, EngineFailure):
        return error.answer is not None or error.reason in ("unreachable", "key_refused")
    return isinstance(error, ApiError)
