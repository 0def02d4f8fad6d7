"""The director takes a request from its first attempt to the last byte of its response, in one loop:

1. Admit: the request waits in the queue while no engines can serve it.
2. Schedule: all the engines of an attempt are chosen at once.
3. Run: encode, prefill and decode are called in turn, up to the first token.
4. Classify: a failure rules something out, and the loop begins again with what is left.
5. Respond: the engine's response is relayed to the client.

An attempt also ends, with no failure, if a pod that it has yet to call leaves the endpoint registry.
"""

from contextlib import closing
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from epd_connector.contracts.router_config import Fallback
from epd_router.api.response_formats import JsonResponse
from epd_router.engine_client.client import OpenResponse
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure
from epd_router.flowcontrol.queue import Queue, Wait
from epd_router.pipeline.context import Attempt, RequestContext, ResponseWriter
from epd_router.pipeline.encoding import ItemEncoder
from epd_router.pipeline.placement import Placement
from epd_router.pipeline.retry import ITEM_LOST, PAGES_LOST, lost_transfer, no_fallback
from epd_router.pipeline.stages import Stages, report_in
from epd_router.scheduling.types import UNSPLIT, SchedulingResult
from epd_router.state.in_flight import InFlight
from epd_router.state.transfer_stats import Transfer, TransferStats


@dataclass(frozen=True)
class Director:
    """This serves every request that goes through the stages."""

    _fallback: Fallback
    _queue: Queue
    _placement: Placement
    _encoder: ItemEncoder
    _stages: Stages
    _in_flight: InFlight
    _transfers: TransferStats

    async def serve(self, context: RequestContext, writer: ResponseWriter) -> None:
        """Write the whole response, or raise ApiError."""
        try:
            while True:
                context.stats.start_attempt()
                while isinstance(result := self._placement.schedule(context), Wait):
                    context.release_embeddings()
                    await self._queue.wait(result, len(context.media.unencoded()), context.stats)
                attempt = self._begin(context, result)
                with attempt.usage:
                    try:
                        response = await self._run(context, attempt)
                    except EngineFailure as failure:
                        self._classify(context, attempt, failure)
                        continue
                    except ApiError:
                        if attempt.consumer:  # a refusal is as quick as a failure, and only this pod may give it
                            self._placement.back_off(attempt.consumer)
                        raise
                    if response:
                        return await self._respond(context, attempt, response, writer)
        finally:
            context.release_embeddings()

    def _begin(self, context: RequestContext, result: SchedulingResult) -> Attempt:
        if context.request.generates:
            context.stats.prefill = "none" if "prefill" in result.stages else "local"
            if context.request.parts:
                context.stats.encode = "none" if "encode" in result.stages else "local"
        if not (context.embeddings and context.embeddings.suits(result.prompt_engine)):
            context.release_embeddings()
            context.embeddings = self._stages.begin_transfer(context, result.encoders, result.prompt_engine)
        return Attempt(result, context.embeddings, self._in_flight.on(result.prefill, result.decode))

    async def _run(self, context: RequestContext, attempt: Attempt) -> OpenResponse | None:
        """Return the response once it has begun, or None if the request must be scheduled again."""
        result = attempt.result
        if "encode" in result.stages and not await self._encode(context, attempt):
            return None
        for stage in result.missing:
            if stage != "encode":
                context.stats.fallbacks[stage] = context.failures.reason(stage)
        if result.prefill and not await self._prefill(context, attempt, result.prefill):
            return None
        return await self._decode(context, attempt)

    async def _encode(self, context: RequestContext, attempt: Attempt) -> bool:
        """Get the items encoded, or leave them to the next engine. Return whether the attempt goes on."""
        result, media, placement = attempt.result, context.media, self._placement
        if context.has_lost_items and self._fallback.encode:
            return self._leave_items(context, attempt, ITEM_LOST)
        if attempt.embeddings.is_possible and result.encoders and media.unencoded():
            with context.stats.timing("encode"):
                if not context.had_dry_run and self._encoder.is_worth_a_dry_run(context, attempt):
                    context.had_dry_run = True
                    if await self._stages.fails_dry_run(context, result.prompt_engine):
                        context.stages = UNSPLIT  # one engine then refuses it in its own words
                        return False
                await self._encoder.encode_all(context, attempt)
        if placement.must_replace(context, result.prefill, result.decode):
            return False
        if media.is_encoded:
            attempt.encoders = media.encoders()
            context.stats.encode = "cached" if context.index_hits == len(media.encodings) else "remote"
            return True
        if placement.must_replace(context, *result.encoders):
            return False
        reason = context.failures.reason("encode") if attempt.embeddings.is_possible else "no_consumer"
        if self._fallback.encode:
            return self._leave_items(context, attempt, reason)
        if any(map(placement.has_left, result.encoders)):
            return False
        raise no_fallback("encode", reason)

    def _leave_items(self, context: RequestContext, attempt: Attempt, reason: str) -> bool:
        context.stats.fallbacks["encode"] = reason
        attempt.usage.need("encoder", len(context.media.unencoded()))
        return True

    async def _prefill(self, context: RequestContext, attempt: Attempt, engine: Engine) -> bool:
        """Get the prompt computed. Return whether a decode engine is left to read its pages."""
        decode = attempt.result.decode
        attempt.consumer, context.stats.engines["prefill"] = engine, engine.name
        attempt.usage.need("prefill", 1)
        with context.stats.timing("prefill"):
            attempt.prefilled, attempt.kv = await self._stages.prefill(context, engine, attempt.embeddings, decode)
        context.stats.prefill = "remote"
        attempt.usage.leave(engine)
        self._end_prompt(attempt, engine)
        self._read_embeddings_report(context, attempt, engine, attempt.prefilled)
        if self._placement.must_replace(context, decode):
            if not (other := self._placement.replacement(context, decode)):
                attempt.kv.release()
                return False
            attempt.result = replace(attempt.result, decode=other)
            attempt.usage.leave(decode)
            attempt.usage.place(other)
        return True

    async def _decode(self, context: RequestContext, attempt: Attempt) -> OpenResponse:
        result, engine = attempt.result, attempt.result.decode
        attempt.consumer, context.stats.engines["decode"] = engine, engine.name
        attempt.usage.need("decode", 1)
        if not attempt.kv and ("prefill" in result.stages or engine.role == "prefill"):
            attempt.usage.need("prefill", 1)
        with context.stats.timing("decode"):
            response = await self._stages.decode(context, engine, attempt.embeddings, attempt.kv)
        self._end_prompt(attempt, engine)
        if attempt.kv and attempt.kv.is_needed:
            self._transfers.add(Transfer("kv", [result.prompt_engine], engine))
        return response

    def _end_prompt(self, attempt: Attempt, engine: Engine) -> None:
        attempt.usage.need("encoder", 0)
        attempt.usage.need("prefill", 0)
        if attempt.embeddings.is_pushed_to(engine):
            self._transfers.add(Transfer("embeddings", attempt.encoders, engine))

    def _classify(self, context: RequestContext, attempt: Attempt, failure: EngineFailure) -> None:
        """Rule out what a consumer's failure is blamed on: its pod, the prefill pod or the embeddings."""
        result, placement, engine = attempt.result, self._placement, attempt.consumer
        assert engine
        placement.back_off(engine)
        needs_pages = attempt.kv is not None and attempt.kv.is_needed
        lost = lost_transfer(failure, needs_pages=needs_pages, needs_items=attempt.embeddings.is_needed_by(engine))
        if not lost:
            placement.add_failure(context, engine, failure)
        elif lost == PAGES_LOST:
            self._suspect(context, Transfer("kv", [result.prompt_engine], engine), lost)
            placement.add_lost_pages(context, result.prompt_engine, engine)
        else:
            self._encoder.distrust_index(context)
            if not context.index_hits:  # or else an offer from the index had gone, and a call to its encoder will do
                if engine == result.prompt_engine:
                    self._suspect(context, Transfer("embeddings", attempt.encoders, engine), lost)
                if context.has_lost_items:  # twice, so it may be the engine
                    if not placement.replacement(context, engine):
                        raise no_fallback("encode", lost)
                    placement.add_failure(context, engine, failure)
                context.has_lost_items = True
            context.release_embeddings()

    def _suspect(self, context: RequestContext, transfer: Transfer, reason: str) -> None:
        self._transfers.doubt(transfer)
        context.suspected.append((transfer, reason))

    async def _respond(
        self, context: RequestContext, attempt: Attempt, response: OpenResponse, writer: ResponseWriter
    ) -> None:
        with closing(response):
            for transfer, reason in context.suspected:  # so the request itself was not at fault
                self._transfers.add(transfer, reason)
            # Nothing is sent again from here on, and a stream can last for minutes.
            context.request.forget()
            context.media.forget_items()
            if isinstance(body := response.body, JsonResponse):
                self._read_response(context, attempt, body)
                await writer.send(200, body.for_client())
                return
            body.on_response = partial(self._read_response, context, attempt)
            try:
                await writer.send_stream(body)
            except EngineFailure as failure:
                self._placement.count_failure("decode", failure)
                message = f"The engine stopped before the answer was complete ({failure.reason})"
                raise failure.error or ApiError.of(502, message) from None

    def _read_response(self, context: RequestContext, attempt: Attempt, response: JsonResponse) -> None:
        """Take decode's reports on its transfers from the response, and give it prefill's count of cache writes."""
        result = attempt.result
        self._read_embeddings_report(context, attempt, result.decode, response)
        if not (attempt.kv and attempt.prefilled):
            return
        response.take_cache_writes_of(attempt.prefilled)
        if "kv" not in attempt.reported and (report := report_in(response.kv_params)):
            attempt.reported.add("kv")
            context.stats.add_transfer("kv", report)
            self._transfers.add_report(Transfer("kv", [result.prompt_engine], result.decode), report)
            if report.failure:
                attempt.kv.release()

    def _read_embeddings_report(
        self, context: RequestContext, attempt: Attempt, engine: Engine, response: JsonResponse
    ) -> None:
        if "encode" not in attempt.result.stages or not (report := report_in(response.ec_params)):
            return
        context.stats.add_transfer("embeddings", report)
        if "embeddings" not in attempt.reported:  # the first consumer waited for them
            self._transfers.add_report(Transfer("embeddings", attempt.encoders, engine), report)
        attempt.reported.add("embeddings")
        if report.failure:
            self._encoder.distrust_index(context)
