"""Takes one request through encode, prefill and decode.

An attempt chooses its engines and calls them in turn. A failure before the first token rules something out: an engine,
items that were thought known, or the use of metadata. The next attempt works with what is left, so attempts are finite.
An attempt also ends, with no failure, if a pod that it has yet to call leaves the roster. If no engines can be chosen
until a pool has started, the request waits between attempts.
"""

import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from epd_connector.contracts.router_config import Stage
from epd_router.api.request import InferenceRequest
from epd_router.api.request_json import Json
from epd_router.api.response_formats import EC_PARAMS, KV_PARAMS, JsonResponse
from epd_router.api.streams import EventStream
from epd_router.cluster import Cluster
from epd_router.connectors.delivery import Delivery
from epd_router.connectors.pages import HOLD_PAGES, Pages
from epd_router.engine_client.connection import Connection
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure, is_over
from epd_router.flowcontrol import queue as holding
from epd_router.pipeline.choice import Chooser
from epd_router.pipeline.dry_run import fails_dry_run, is_worth_a_dry_run
from epd_router.pipeline.encode_stage import EncodeStage
from epd_router.pipeline.failures import ITEM_LOST, PAGES_LOST, Failures, unavailable
from epd_router.pipeline.reports import Reports
from epd_router.scheduling.lineups import Lineup
from epd_router.scheduling.load import Counted
from epd_router.state.encodings import Media
from epd_router.state.in_flight import Claim
from epd_router.telemetry.request_stats import RequestStats

Answer = tuple[JsonResponse | EventStream, Connection]


class Pipeline:
    def __init__(
        self, cluster: Cluster, prompt: InferenceRequest, media: Media, headers: str, stats: RequestStats
    ) -> None:
        self._cluster, self._prompt, self._media, self._headers, self._trace = cluster, prompt, media, headers, stats
        self._failures = Failures(cluster.metrics, cluster.endpoints, prompt.model)
        self._chooser = Chooser(cluster, prompt, media, self._failures)
        self._encode_stage = EncodeStage(cluster, prompt, media, self._failures, headers)
        self._reports = Reports(cluster.evidence, media, self._encode_stage, stats)
        self._claim = Claim(cluster.work)
        self._stages: frozenset[Stage] = frozenset()
        self._delivery: Delivery | None = None
        self._items_lost = self._had_dry_run = False
        self._prefilled: JsonResponse | None = None

    async def run(self, deliver: Callable[[JsonResponse | EventStream], Awaitable[None]]) -> None:
        """Call `deliver` once, with an answer that has begun, or raise ApiError."""
        try:
            while True:
                lineup = await self._next_lineup()
                # Counted from now, so that requests which arrive together do not all pick the same idle engines.
                with (seat := self._cluster.load.on(lineup.server)):
                    if not (answer := await self._attempt(lineup, self._delivery_for(lineup), seat)):
                        continue
                    self._reports.confirm_losses()
                    try:
                        return await deliver(answer[0])
                    finally:
                        self._cluster.client.release(answer[1])
        finally:
            self._claim.release()
            self._end_delivery()

    async def _next_lineup(self) -> Lineup:
        self._trace.start_attempt()
        self._claim.release()
        while isinstance(choice := self._chooser.choose(), holding.Hold):
            self._end_delivery()
            await holding.wait(self._cluster, choice, len(self._media.unencoded()), self._trace)
        self._take_stages(choice.stages)
        return choice

    def _delivery_for(self, lineup: Lineup) -> Delivery:
        if not (self._delivery and self._delivery.suits(lineup)):
            self._end_delivery()
            self._delivery = self._cluster.connectors.delivery(self._media, lineup)
        return self._delivery

    def _end_delivery(self) -> None:
        if self._delivery:
            self._delivery.release()
            self._delivery = None

    def _take_stages(self, stages: frozenset[Stage]) -> None:
        self._stages, prompt, stats = stages, self._prompt, self._trace
        if prompt.generates and prompt.parts:
            stats.encode = "none" if "encode" in stages else "local"
        if prompt.generates:
            stats.prefill = "none" if "prefill" in stages else "local"

    async def _attempt(self, lineup: Lineup, delivery: Delivery, seat: Counted) -> Answer | None:
        with self._cluster.load.on(lineup.prefill):
            if "encode" in self._stages and not await self._encode(lineup, delivery):
                return None
            if "encode" in self._trace.fallbacks:
                self._claim.set("encoder", len(self._media.unencoded()))
            for stage in lineup.missing:
                if stage != "encode":
                    self._trace.fallbacks[stage] = self._failures.reason(stage)
            try:
                pages = await self._prefill(lineup.prefill, lineup.server, delivery) if lineup.prefill else None
            except EngineFailure as failure:
                self._recover(lineup, lineup.reader, delivery, failure)
                return None
        if pages and self._chooser.must_replace(lineup.server):
            if not (twin := self._cluster.load.lightest(self._failures.twins(lineup.server))):
                pages.release(may_be_reading=False)
                return None
            lineup.server = twin
            seat.move_to(twin)
        try:
            return await self._decode(lineup, delivery, pages)
        except EngineFailure as failure:
            if pages and pages.are_needed and failure.reason == "engine_error":
                self._reports.suspect_loss("kv", {lineup.reader}, lineup.server, PAGES_LOST)
                self._failures.add_lost_pages(lineup.reader, lineup.server)
            else:
                self._recover(lineup, lineup.server, delivery, failure)
            return None

    async def _encode(self, lineup: Lineup, delivery: Delivery) -> bool:
        """Returns whether the lineup still stands."""
        may_fall_back = self._cluster.config.fallback.encode
        if self._items_lost and may_fall_back:
            self._trace.fallbacks["encode"] = ITEM_LOST
            return True
        if delivery.possible and lineup.encoders and self._media.unencoded():
            with self._trace.timing("encode"):
                if await self._fails_dry_run(lineup, delivery):
                    self._chooser.keep_whole()
                    return False
                await self._encode_stage.run(lineup, delivery)
        if self._chooser.must_replace(lineup.prefill, lineup.server):
            return False
        if self._media.is_encoded:
            self._trace.encode = "cached" if self._encode_stage.known == len(self._media.encodings) else "remote"
            return True
        if self._chooser.must_replace(*lineup.encoders):
            return False
        reason = self._failures.reason("encode") if delivery.possible else "no_consumer"
        if not may_fall_back:
            if not all(map(self._cluster.endpoints.has, lineup.encoders)):
                return False
            raise unavailable("encode", reason)
        self._trace.fallbacks["encode"] = reason
        return True

    async def _fails_dry_run(self, lineup: Lineup, delivery: Delivery) -> bool:
        if self._had_dry_run or not is_worth_a_dry_run(self._encode_stage.to_compute(lineup, delivery)):
            return False
        self._had_dry_run = True
        return await fails_dry_run(self._cluster.client, self._prompt, lineup.reader)

    @contextmanager
    def _backing_off(self, engine: Engine) -> Iterator[None]:
        """A refusal counts too: it is as quick as a failure, and the pod may be the only one to give it."""
        try:
            yield
        except (ApiError, EngineFailure):
            self._cluster.load.back_off(engine, self._cluster.endpoints.engines())
            raise

    async def _prefill(self, engine: Engine, decode: Engine, delivery: Delivery) -> Pages:
        body = self._prompt.for_prefill(delivery.write)
        body |= _transfer_fields(delivery.for_consumer(engine), HOLD_PAGES)
        self._trace.engines["prefill"] = engine.name
        self._claim.set("prefill", 1)
        with self._trace.timing("prefill"), self._backing_off(engine):
            call = self._cluster.connectors.with_late_release(self._prompt.call(body), decode)
            reply = await self._cluster.client.ask(engine, call, self._headers)
        self._note_answered(engine, delivery)
        pages = self._cluster.connectors.pages(reply.kv_params, decode)
        self._trace.prefill, self._prefilled = "remote", reply
        self._note_reports(reply, engine, None)
        return pages

    async def _decode(self, lineup: Lineup, delivery: Delivery, pages: Pages | None) -> Answer:
        engine = lineup.server
        params = _transfer_fields(delivery.for_consumer(engine), pages.for_decode() if pages else {})
        call = self._prompt.call(self._prompt.for_decode(delivery.write) | params)
        on_response = functools.partial(self._note_answer, lineup, pages)
        self._trace.engines["decode"] = engine.name
        self._claim.set("decode", 1)
        if not pages and ("prefill" in self._stages or engine.role == "prefill"):
            self._claim.set("prefill", 1)
        try:
            with self._trace.timing("decode"), self._backing_off(engine):
                reply, connection = await self._cluster.client.open(engine, call, self._headers)
        except BaseException as error:
            if pages:
                pages.release(may_be_reading=not is_over(error))
            raise
        self._note_answered(engine, delivery)
        if pages and pages.are_needed:
            self._cluster.evidence.passed("kv", (lineup.reader,), engine)
        if isinstance(reply, EventStream):
            reply.on_response = on_response
        else:
            on_response(reply)
        return reply, connection

    def _recover(self, lineup: Lineup, engine: Engine, delivery: Delivery, failure: EngineFailure) -> None:
        # vLLM reports an item that it could neither fetch nor compute as a plain internal error.
        if not (failure.reason == "engine_error" and delivery.is_needed_by(engine)):
            self._failures.add(engine, failure)
            return
        if not self._encode_stage.distrust():
            if engine == lineup.reader:
                self._reports.suspect_loss("embeddings", self._media.encoders(), engine, ITEM_LOST)
            if self._items_lost:  # twice, so it may be the engine
                if not self._failures.twins(engine):
                    raise unavailable("encode", ITEM_LOST)
                self._failures.add(engine, failure)
            self._items_lost = True
        delivery.release()

    def _note_answered(self, engine: Engine, delivery: Delivery) -> None:
        self._claim.end_prompt()
        delivery.answered(engine)
        if delivery.is_pushed_to(engine):
            self._cluster.evidence.passed("embeddings", self._media.encoders(), engine)

    def _note_answer(self, lineup: Lineup, pages: Pages | None, reply: JsonResponse) -> None:
        self._note_reports(reply, lineup.server, lineup.prefill)
        if pages and self._prefilled:
            reply.take_cache_writes_of(self._prefilled)
        if pages and "prefill" in self._trace.fallbacks:
            pages.release(may_be_reading=False)

    def _note_reports(self, reply: JsonResponse, engine: Engine, prefill: Engine | None) -> None:
        if "encode" in self._stages:
            self._reports.read_embeddings(reply, engine)
        self._reports.read_pages(reply, engine, prefill)


def _transfer_fields(ec_params: Json, kv_params: Json) -> Json:
    return {name: params for name, params in ((EC_PARAMS, ec_params), (KV_PARAMS, kv_params)) if params}
