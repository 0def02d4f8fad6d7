"""Request stats record what became of one request, for its response's headers, its log line and the metrics."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from epd_connector.contracts.handoff import Report
from epd_connector.contracts.labels import Role
from epd_connector.contracts.router_config import Stage

Route = Literal["none", "cached", "remote", "local", "fallback"]


@dataclass(slots=True)
class _Timer:
    seconds: dict[Stage, float]
    stage: Stage
    start: float = 0.0

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds[self.stage] = self.seconds.get(self.stage, 0) + time.perf_counter() - self.start


class RequestStats:
    """The pipeline writes these, and never reads them."""

    awaited: frozenset[Role] = frozenset()
    """The pools for whose first pod the request is waiting."""

    def __init__(self) -> None:
        self.encode: Route = "none"
        self.prefill: Route = "none"
        self.seconds: dict[Stage, float] = {}
        self.fallbacks: dict[Stage, str] = {}
        """Why another engine did a stage's work."""
        self.skipped: Mapping[Stage, str] = {}
        """Why the scheduler passed over a stage's pool."""
        self.engines: dict[Stage, str] = {}
        self.migrations: list[dict[str, str]] = []
        self._transfers: dict[str, Report] = {}

    def timing(self, stage: Stage) -> _Timer:
        return _Timer(self.seconds, stage)

    def start_attempt(self) -> None:
        """Forget the last attempt's route. Only the times add up over all attempts."""
        self.skipped = {}
        self.fallbacks.clear()
        self._transfers.clear()
        self.engines.clear()

    def add_transfer(self, link: Literal["embeddings", "kv"], report: Report) -> None:
        """Record a consumer's report. The first on each link is shown, since that consumer waited for the bytes."""
        is_first = self._transfers.setdefault(link, report) is report
        if is_first and link == "embeddings" and report.complete and self.fallbacks.pop("encode", ""):
            self.encode = "cached"  # no encoder offered the items, and yet nobody computed them
        if report.failure:
            self.fallbacks.setdefault("encode" if link == "embeddings" else "prefill", report.failure)

    def summary(self) -> dict[str, object]:
        summary = {
            "route": self._route(),
            "engines": self.engines,
            "fallbacks": self.fallbacks,
            "skipped": self.skipped,
        }
        return {**summary, "migrations": self.migrations} if self.migrations else {**summary}

    def headers(self) -> dict[str, str]:
        headers = {"x-epd-route": self._route()}
        timings = [f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in self.seconds.items()]
        timings += [
            f'{name};dur={report.seconds * 1000:.1f};desc="{report.bytes} bytes"'
            for name, report in self._transfers.items()
        ]
        if timings:
            headers["Server-Timing"] = ", ".join(timings)
        return headers

    def _route(self) -> str:
        encode = "fallback" if "encode" in self.fallbacks else self.encode
        # Without decode there is no handoff, so the response must not pass for a disaggregated one.
        prefill = "fallback" if self.fallbacks.keys() & {"prefill", "decode"} else self.prefill
        return f"encode={encode},prefill={prefill}"
