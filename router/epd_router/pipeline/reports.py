"""Turns what a request learns of its transfers into its trace, and into evidence on the links."""

from epd_connector.contracts.handoff import read_report
from epd_router.api.response_formats import JsonResponse
from epd_router.engine_client.engine import Engine
from epd_router.pipeline.encode_stage import EncodeStage
from epd_router.state.encodings import Media
from epd_router.state.transfer_stats import Link, TransferStats, as_label
from epd_router.telemetry.request_stats import RequestStats


class Reports:
    def __init__(self, evidence: TransferStats, media: Media, encode_stage: EncodeStage, stats: RequestStats) -> None:
        self._evidence, self._media, self._encode_stage, self._trace = evidence, media, encode_stage, stats
        self._lost: list[tuple[Link, set[Engine], Engine, str]] = []

    def suspect_loss(self, link: Link, producers: set[Engine], consumer: Engine, reason: str) -> None:
        self._evidence.doubt(link, producers, consumer)
        self._lost.append((link, producers, consumer, reason))

    def confirm_losses(self) -> None:
        """Once the request is answered, its earlier failures are known not to be its own fault."""
        for lost in self._lost:
            self._evidence.failed(*lost)

    def read_embeddings(self, reply: JsonResponse, engine: Engine) -> None:
        if not (reply.ec_params and (report := read_report(reply.ec_params))):
            return
        stats = self._trace
        # The first consumer is the one that waited for them.
        if stats.transfers.setdefault("embeddings", report) is report:
            if self._media.is_encoded:
                self._evidence.reported("embeddings", self._media.encoders(), engine, report)
            if report.complete and "encode" in stats.fallbacks:
                del stats.fallbacks["encode"]
                stats.encode = "cached"  # no encoder offered the items, and yet nobody computed them
        if report.failure:
            self._encode_stage.distrust()
            stats.fallbacks.setdefault("encode", as_label(report.failure))

    def read_pages(self, reply: JsonResponse, engine: Engine, prefill: Engine | None) -> None:
        """`prefill` is the engine whose pages this one was sent."""
        if not (reply.kv_params and (report := read_report(reply.kv_params))):
            return
        if prefill and self._trace.transfers.setdefault("kv", report) is report:
            self._evidence.reported("kv", (prefill,), engine, report)
        if report.failure:
            self._trace.fallbacks.setdefault("prefill", as_label(report.failure))
