"""These are the router's Prometheus metrics."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from epd_router.telemetry.request_stats import RequestStats

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """This declares every series. The gauges keep no count of their own: app.py binds each to the state it shows."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_flight = Gauge("epd_router_requests_in_flight", "Requests being served", registry=registry)
        self.waiting = Gauge("epd_router_requests_waiting", "Requests waiting for a pool to start", registry=registry)
        self.held_bytes = Gauge("epd_router_held_bytes", "Bodies and downloads held for requests", registry=registry)
        self.ejected = Gauge("epd_router_pods_left_out", "Ready pods that have stalled", registry=registry)
        self.pool_in_flight = Gauge(
            "epd_router_pool_in_flight", "A pool's work, over the last seconds", ["role"], registry=registry
        )
        hits = Counter(
            "epd_router_hits",
            "Items that needed no call to an encoder; prompts sent where their start had gone before",
            ["stage"],
            registry=registry,
        )
        self.hits = {stage: hits.labels(stage) for stage in ("encode", "prefill")}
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
        self._count, self._time = functools.cache(self._requests.labels), functools.cache(self._seconds.labels)

    def record(self, path: str, status: int, stats: RequestStats) -> None:
        """Count a request that has ended."""
        self._count(path, status).inc()
        for stage, seconds in stats.seconds.items():
            self._time(stage).observe(seconds)
        for stage, reason in stats.fallbacks.items():
            self._fallbacks.labels(stage, reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
