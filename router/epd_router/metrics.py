"""The router's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from epd_router.trace import Trace

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_flight = Gauge("epd_router_requests_in_flight", "Requests being served", registry=registry)
        self.engine_failures = Counter(
            "epd_router_engine_failures", "Calls to engines that failed", ["role", "reason"], registry=registry
        )
        self._requests = Counter("epd_router_requests", "Finished requests", ["path", "status"], registry=registry)
        self._fallbacks = Counter(
            "epd_router_fallbacks",
            "Requests in which another engine did a stage's work",
            ["stage", "reason"],
            registry=registry,
        )
        self._seconds = Histogram(
            "epd_router_stage_seconds",
            "A request's time in a stage; for a stream, decode ends at the first token",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )

    def record(self, path: str, status: int, trace: Trace) -> None:
        self._requests.labels(path, status).inc()
        for stage, seconds in trace.seconds.items():
            self._seconds.labels(stage).observe(seconds)
        for stage, reason in trace.fallbacks.items():
            self._fallbacks.labels(stage, reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
