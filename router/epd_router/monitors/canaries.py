"""Sends one tiny request over one link between two engines, past placement and the clients' metrics.

No cache can have a canary's item or prompt. Mooncake's and NIXL's consumers wait for what they were told of, and fail
the request if it does not come, so with them an answer proves that the bytes crossed.
"""

import re
import secrets
from collections import Counter
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from epd_connector.contracts.handoff import read_report
from epd_router.api.parts import Part
from epd_router.api.request import CHAT_PATH, COMPLETIONS_PATH, Call
from epd_router.api.request_json import Json
from epd_router.api.response_formats import EC_PARAMS, KV_PARAMS
from epd_router.cluster import Cluster
from epd_router.connectors.pages import HOLD_PAGES
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure, is_over
from epd_router.media.items import Item
from epd_router.monitors import samples
from epd_router.pipeline.failures import ITEM_LOST, PAGES_LOST
from epd_router.scheduling.lineups import Lineup
from epd_router.state.encodings import Media
from epd_router.state.transfer_stats import Link, as_label

_RECEIVED = "received"
_COUNTER = re.compile(
    rb'^epd_encoder_cache_(?:bytes|failures)_total\{[^}]*?\b(?:direction|reason)="(\w+)"[^}]*\} ([0-9.e+]+)$', re.M
)


class Result(NamedTuple):
    kind: Literal["crossed", "failed", "refused", "unanswered"]
    """The last two say nothing about the link: the model takes no such request, or an engine did not serve it."""
    reason: str = ""


CROSSED = Result("crossed")


class Canaries:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def send(self, link: Link, producer: Engine, consumer: Engine) -> Result:
        try:
            fields = {"max_tokens": 1, "cache_salt": secrets.token_hex(16)}
            if link == "kv":
                return await self._pages(producer, consumer, fields)
            with suppress(ApiError):
                return await self._item(producer, consumer, fields, samples.image())
            return await self._item(producer, consumer, fields, samples.sound())
        except ApiError as error:
            return Result("refused", f"HTTP {error.status}")
        except EngineFailure as failure:
            return Result("failed" if failure.reason == "no_handoff" else "unanswered", failure.reason)

    async def _pages(self, prefill: Engine, decode: Engine, fields: Json) -> Result:
        """Both connectors move a block that is partly full, and such a block stays in no prefix cache."""
        client, connectors = self._cluster.client, self._cluster.connectors
        fields = {**fields, "prompt": secrets.token_hex(12)}
        call = _call(COMPLETIONS_PATH, fields | {KV_PARAMS: HOLD_PAGES})
        prefilled = await client.ask(prefill, connectors.with_late_release(call, decode))
        pages = connectors.pages(prefilled.kv_params, decode)
        try:
            call = _call(COMPLETIONS_PATH, fields | {KV_PARAMS: pages.for_decode()})
            reply = await client.ask(decode, call)
        except BaseException as error:
            pages.release(may_be_reading=not is_over(error))
            if pages.are_needed and isinstance(error, EngineFailure) and error.reason == "engine_error":
                return Result("failed", PAGES_LOST)
            raise
        return CROSSED if pages.are_needed else _as_reported(reply.kv_params)

    async def _item(self, encoder: Engine, consumer: Engine, fields: Json, part: Part) -> Result:
        """The consumer gets the media too, so that it answers with the reason if the embeddings do not come."""
        client, item = self._cluster.client, Item(secrets.token_hex(32), part.url)
        media = Media({part: item})
        delivery = self._cluster.connectors.delivery(media, Lineup([encoder], None, consumer))
        fields = {**fields, "messages": [{"role": "user", "content": [media.with_bytes(part)]}]}
        try:
            params = delivery.for_encoder(part, ())
            call = _call(CHAT_PATH, fields | ({EC_PARAMS: params} if params else {}))
            delivery.accept(encoder, part, (await client.ask(encoder, delivery.with_late_release(call))).ec_params)
            call = _call(CHAT_PATH, fields | {EC_PARAMS: delivery.for_consumer(consumer)})
            if not delivery.is_pushed_to(consumer):
                return await self._pull(consumer, call)
            try:
                await client.ask(consumer, call)
            except EngineFailure as failure:
                if failure.reason == "engine_error":
                    return Result("failed", ITEM_LOST)
                raise
            delivery.answered(consumer)
            return CROSSED
        finally:
            delivery.release()

    async def _pull(self, consumer: Engine, call: Call) -> Result:
        """Shared storage stands in for a failed pull without a word in the report. The engine's counters tell."""
        if not self._cluster.config.shared_storage:
            return _as_reported((await self._cluster.client.ask(consumer, call)).ec_params)
        before = await self._counters_of(consumer)
        result = _as_reported((await self._cluster.client.ask(consumer, call)).ec_params)
        if result != CROSSED:
            return result
        risen = await self._counters_of(consumer) - before
        if reasons := sorted(risen.keys() - {_RECEIVED, "sent"}):
            return Result("failed", as_label(reasons[0]))
        return CROSSED if risen[_RECEIVED] else Result("unanswered", "no_bytes")

    async def _counters_of(self, engine: Engine) -> Counter[str]:
        """Bytes by direction and failures by reason, over all data ranks."""
        status, text = await self._cluster.client.get(engine, "/metrics")
        if status != 200:
            raise EngineFailure("bad_answer")
        counters: Counter[str] = Counter()
        for label, value in _COUNTER.findall(text):
            counters[label.decode()] += int(float(value))
        return counters


def _call(path: str, body: Json) -> Call:
    """Without `model` an engine uses its base model, whatever its served names are."""
    return Call(path, [msgspec.json.encode(body)])


def _as_reported(params: Json) -> Result:
    report = read_report(params)
    if report and report.failure:
        return Result("failed", as_label(report.failure))
    return CROSSED if report and report.bytes else Result("unanswered", "no_bytes")
