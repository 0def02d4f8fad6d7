"""Has one request's items encoded, each by the encoder that owns it, unless another request just did."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

from epd_router.api.parts import Part
from epd_router.api.request import InferenceRequest
from epd_router.api.response_formats import EC_PARAMS
from epd_router.cluster import Cluster
from epd_router.connectors.delivery import Delivery
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure
from epd_router.pipeline.failures import Failures
from epd_router.scheduling.lineups import Lineup
from epd_router.scheduling.owners import encoders_for
from epd_router.state.encoder_cache_index import Key
from epd_router.state.encodings import Media
from epd_router.tasks import together

_PAST_THE_ENCODERS_BUDGET = b"exceeds the pre-allocated encoder cache size"
FILES_PER_ENCODER = 2
"""How many of a request's videos and audio clips are encoded at once, for each encoder. Only an engine knows what one
decodes to, and its limit on that is for one call."""


class EncodeStage:
    def __init__(
        self, cluster: Cluster, prompt: InferenceRequest, media: Media, failures: Failures, headers: str
    ) -> None:
        self._cluster, self._prompt, self._media = cluster, prompt, media
        self._failures, self._headers = failures, headers
        self._trusts_known = True
        self._keys: list[Key] = []
        self.known = 0
        """How many of the present encodings needed no call."""

    async def run(self, lineup: Lineup, delivery: Delivery) -> None:
        if not self._media.encodings:
            self.known = 0
        files = asyncio.Semaphore(FILES_PER_ENCODER * max(1, len(lineup.encoders)))

        async def encode(item_id: str, part: Part) -> None:
            async with nullcontext() if part.modality == "image" else files:
                await self._encode(item_id, part, lineup, delivery)

        await together(encode(item_id, part) for item_id, part in self._media.unencoded().items())

    def to_compute(self, lineup: Lineup, delivery: Delivery) -> list[Part]:
        """Return the items for which an encoder would be called."""
        fingerprint, known = lineup.server.fingerprint, self._cluster.known
        return [
            part
            for item_id, part in self._media.unencoded().items()
            if not (delivery.serves_any_engine and known.has(Key(fingerprint, item_id)))
        ]

    def distrust(self) -> bool:
        """After an engine could not get the items. Returns whether any had come without a call to its encoder."""
        for key in self._keys:
            self._cluster.known.forget(key)
        self._trusts_known, was_known = False, self.known > 0
        return was_known

    async def _encode(self, item_id: str, part: Part, lineup: Lineup, delivery: Delivery) -> None:
        if not delivery.serves_any_engine:
            await self._call(item_id, part, lineup.encoders, delivery)
            return
        known, key = self._cluster.known, Key(lineup.server.fingerprint, item_id)
        self._keys.append(key)
        if self._trusts_known and (encoding := await known.find(key)):
            self._media.encodings[item_id] = encoding
            self.known += 1
            self._cluster.metrics.hits["encode"].inc()
            return
        with known.encoding(key):
            if await self._call(item_id, part, lineup.encoders, delivery):
                known.add(key, self._media.encodings[item_id])

    async def _call(self, item_id: str, part: Part, encoders: Sequence[Engine], delivery: Delivery) -> bool:
        cluster = self._cluster
        for encoder in (in_order := encoders_for(item_id, encoders, cluster.load)):
            if not self._is_usable(encoder):
                continue
            params = delivery.for_encoder(part, [one for one in in_order if one != encoder and self._is_usable(one)])
            call = self._prompt.encoder_call(self._media.with_bytes(part), {EC_PARAMS: params} if params else {})
            cluster.work.meters["encoder"].add(1)
            try:
                with cluster.load.on(encoder):
                    reply = await cluster.client.ask(encoder, delivery.with_late_release(call), self._headers)
                delivery.accept(encoder, part, reply.ec_params)
            except EngineFailure as failure:
                self._failures.add(encoder, failure)
                cluster.load.back_off(encoder, encoders)
            except ApiError as refusal:
                if _PAST_THE_ENCODERS_BUDGET not in refusal.body:
                    raise
                return False  # another pool's budget may be larger, and otherwise that pool refuses it too
            else:
                return True
            finally:
                cluster.work.meters["encoder"].add(-1)
        return False

    def _is_usable(self, encoder: Engine) -> bool:
        endpoints = self._cluster.endpoints
        return (
            endpoints.has(encoder) and encoder.name not in endpoints.left_out and not self._failures.rules_out(encoder)
        )
