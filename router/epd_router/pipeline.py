"""Takes one request through encode, prefill and decode.

An attempt chooses its engines and calls them in turn. A failure before the first token rules something out, an engine
or the use of metadata, and the next attempt works with what is left. So attempts are finite.
"""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

from epd_connector.handoff import REPORT_KEY, Offer, Ticket, read_report, read_ticket
from epd_router.chat import EC_PARAMS, KV_PARAMS, Chat
from epd_router.encodings import Encoding, Media
from epd_router.engines import EngineClient
from epd_router.errors import EngineFailure
from epd_router.failures import Failures, unavailable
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
    release: Callable[[Ticket | Offer], None]


class Pipeline:
    def __init__(self, cluster: Cluster, chat: Chat, media: Media, headers: Mapping[str, str], trace: Trace) -> None:
        self._cluster = cluster
        self._chat = chat
        self._media = media
        self._headers = headers
        self._trace = trace
        self._failures = Failures(cluster.metrics)
        self._stages = _stages(cluster.config, chat)
        self._fingerprint: str | None = None
        self._items_lost = False
        self._ticket: Ticket | None = None
        if chat.parts and "encode" not in self._stages:
            trace.encode = "local"
        if "prefill" not in self._stages:
            trace.prefill = "local"

    async def run(self, deliver: Callable[[Whole | Stream], Awaitable[None]]) -> None:
        """Call `deliver` once, with an answer that has begun, or raise ApiError."""
        try:
            while True:
                self._trace.start_attempt()
                async with AsyncExitStack() as held:
                    reply = await self._attempt(self._choose(), held)
                    self._release_pages()
                    if reply is not None:
                        return await deliver(reply)
        finally:
            self._release_pages()
            self._release_items()

    def _choose(self) -> Lineup:
        cluster = self._cluster
        fallback = cluster.config.fallback
        choices = lineups(self._failures.remaining(cluster.roster.engines()), self._stages, cluster.load)
        if lineup := next((one for one in choices if not forbidden(one, fallback)), None):
            return lineup
        if choices and (stage := forbidden(choices[0], fallback)):
            raise self._failures.no_fallback(stage)
        raise self._failures.no_engine() if fallback.decode else self._failures.no_fallback("decode")

    async def _attempt(self, lineup: Lineup, held: AsyncExitStack) -> Whole | Stream | None:
        if lineup.server.fingerprint != self._fingerprint:
            self._fingerprint = lineup.server.fingerprint
            self._release_items()
        # Counted from now, so that requests which arrive together do not all pick the same idle engines.
        held.enter_context(self._cluster.load.on(lineup.server))
        with self._cluster.load.on(lineup.prefill):
            await self._encode(lineup)
            for stage in lineup.missing:
                if stage != "encode":
                    self._trace.fallbacks[stage] = self._failures.reason(stage)
            try:
                kv_params = await self._prefill(lineup.prefill) if lineup.prefill else {}
            except EngineFailure as failure:
                self._recover(lineup.prefill or lineup.server, failure)
                return None
        try:
            return await self._decode(lineup.server, kv_params, held)
        except EngineFailure as failure:
            self._recover(lineup.server, failure)
            return None

    async def _encode(self, lineup: Lineup) -> None:
        if "encode" not in self._stages:
            return
        may_fall_back = self._cluster.config.fallback.encode
        if self._items_lost and may_fall_back:
            self._trace.fallbacks["encode"] = "item_lost"
            return
        if lineup.encoders and (wanted := self._media.unencoded()):
            with self._trace.timing("encode"):
                await together(self._encode_item(item_id, part, lineup) for item_id, part in wanted.items())
        if self._media.unencoded():
            if not may_fall_back:
                raise self._failures.no_fallback("encode")
            self._trace.fallbacks["encode"] = self._failures.reason("encode")
        else:
            self._trace.encode = "remote"

    async def _encode_item(self, item_id: str, part: Part, lineup: Lineup) -> None:
        body = self._chat.for_encoder(self._media.with_bytes(part))
        for encoder in by_affinity(item_id, lineup.encoders):
            if self._failures.rules_out(encoder):
                continue
            try:
                reply = await self._cluster.client.ask(encoder, self._chat.path, body, self._headers)
                self._media.encodings[item_id] = Encoding.read(part.modality, reply.ec_params)
            except EngineFailure as failure:
                self._failures.add(encoder, failure)
            else:
                return

    async def _prefill(self, engine: Engine) -> Json:
        body = self._chat.for_prefill(self._media.for_consumer)
        body |= _transfer_fields(self._media.ec_params(), {}, report=True)
        body[KV_PARAMS] = {"do_remote_decode": True}
        with self._trace.timing("prefill"):
            reply = await self._cluster.client.ask(engine, self._chat.path, body, self._headers)
        if not reply.kv_params.get("do_remote_prefill"):
            raise EngineFailure("no_handoff")
        self._ticket = read_ticket(reply.kv_params)
        self._trace.prefill = "remote"
        self._note_reports(reply)
        # Passed on whole: vLLM adds prefill's own cache hits, which decode reports in place of the transferred tokens.
        return reply.kv_params

    async def _decode(self, engine: Engine, kv_params: Json, held: AsyncExitStack) -> Whole | Stream:
        body = self._chat.for_decode(self._media.for_consumer)
        body |= _transfer_fields(self._media.ec_params(), kv_params, report=not self._chat.may_stream)
        with self._trace.timing("decode"):
            call = self._cluster.client.open(engine, self._chat.path, body, self._headers)
            reply = await held.enter_async_context(call)
        if isinstance(reply, Whole):
            self._note_reports(reply)
        if "prefill" not in self._trace.fallbacks:
            self._ticket = None
        return reply

    def _release_pages(self) -> None:
        """Give back pages that decode has not read and now will not."""
        if self._ticket:
            self._cluster.release(self._ticket)
            self._ticket = None

    def _release_items(self) -> None:
        """Only the router knows when no consumer is still to come for them."""
        for offer in self._media.take_offers():
            self._cluster.release(offer)

    def _recover(self, engine: Engine, failure: EngineFailure) -> None:
        # vLLM reports an item that it could neither fetch nor compute as a plain internal error.
        if not (failure.reason == "engine_error" and self._media.by_metadata):
            self._failures.add(engine, failure)
        elif not self._items_lost:
            self._items_lost = True
            self._release_items()
        else:
            raise unavailable("encode", "item_lost")

    def _note_reports(self, reply: Whole) -> None:
        if embeddings := read_report(reply.ec_params):
            # The first consumer is the one that waited for them.
            self._trace.transfers.setdefault("embeddings", embeddings)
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


def _transfer_fields(ec_params: Json, kv_params: Json, *, report: bool) -> Json:
    extra = {REPORT_KEY: True} if report else {}
    return {name: {**params, **extra} for name, params in ((EC_PARAMS, ec_params), (KV_PARAMS, kv_params)) if params}
