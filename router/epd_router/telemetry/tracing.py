"""This exports a span for each request, with one for each wait and stage below it. `OTEL_*` variables configure it.

Importing this takes a while and some memory, so only a router that has somewhere to send spans does.
"""

import os
import time
from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from epd_router.telemetry.request_stats import RequestStats


class Tracer:
    """This makes the spans. The SDK bounds how many wait to be sent, and sends them from a thread of its own."""

    def __init__(self, cluster: str) -> None:
        resource = Resource.create({SERVICE_NAME: f"{cluster}-router"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("epd_router")

    def begin(self, name: str, headers: Mapping[str, str]) -> tuple[trace.Span, dict[str, str]]:
        """Return a request's span, and the headers that make an engine's spans its children."""
        span = self._tracer.start_span(name, propagate.extract(headers), trace.SpanKind.SERVER)
        passed_on: dict[str, str] = {}
        propagate.inject(passed_on, trace.set_span_in_context(span))
        return span, passed_on

    def end(self, span: trace.Span, request_id: str, status: int, stats: RequestStats) -> None:
        if span.is_recording():
            parent, epoch = trace.set_span_in_context(span), time.time() - time.perf_counter()
            stream = (
                [("stream", stats.first_token, time.perf_counter())] if stats.is_streamed and stats.first_token else []
            )
            for name, *times in (*stats.spans, *stream):
                start, end = (int(1e9 * (epoch + each)) for each in times)
                self._tracer.start_span(name, parent, start_time=start).end(end)
            span.set_attribute("http.response.status_code", status)
            span.set_attributes(
                {"epd.request_id": request_id, "epd.tenant": stats.tenant.name, "epd.route": stats.route()}
            )
            span.set_attributes({f"epd.engine.{stage}": pod for stage, pod in stats.engines.items()})
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()


def _exporter() -> SpanExporter:
    if (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    ) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()
