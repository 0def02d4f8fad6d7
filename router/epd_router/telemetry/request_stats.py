"""What became of one request, for its answer's headers."""

import time
from dataclasses import dataclass
from typing import Literal

from epd_connector.contracts.handoff import Report
from epd_connector.contracts.labels import Role
from epd_connector.contracts.router_config import Stage

Route = Literal["none", "cached", "remote", "local", "fallback"]


@dataclass(slots=True)
class _Timing:
    seconds: dict[Stage, float]
    stage: Stage
    start: float = 0.0

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds[self.stage] = self.seconds.get(self.stage, 0) + time.perf_counter() - self.start


class RequestStats:
    awaited: frozenset[Role] = frozenset()
    """The pools for whose first pod the request is waiting."""

    def __init__(self) -> None:
        self.encode: Route = "none"
        self.prefill: Route = "none"
        self.seconds: dict[Stage, float] = {}
        self.fallbacks: dict[Stage, str] = {}
        """Why another engine did a stage's work."""
        self.transfers: dict[Literal["embeddings", "kv"], Report] = {}
        self.engines: dict[Stage, str] = {}
        self.cut_by: str | None = None
        """Why the engine's stream broke after it had begun."""

    def timing(self, stage: Stage) -> _Timing:
        return _Timing(self.seconds, stage)

    def start_attempt(self) -> None:
        """The route describes the attempt that answers, while the times add up over all of them."""
        self.fallbacks.clear()
        self.transfers.clear()
        self.engines.clear()

    def summary(self) -> dict[str, object]:
        return {"route": self._route(), "engines": self.engines, "fallbacks": self.fallbacks}

    def _route(self) -> str:
        encode = "fallback" if "encode" in self.fallbacks else self.encode
        # Without decode there is no handoff, so the answer must not pass for a disaggregated one.
        prefill = "fallback" if self.fallbacks.keys() & {"prefill", "decode"} else self.prefill
        return f"encode={encode},prefill={prefill}"

    def headers(self) -> dict[str, str]:
        headers = {"x-epd-route": self._route()}
        timings = [f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in self.seconds.items()]
        timings += [
            f'{name};dur={report.seconds * 1000:.1f};desc="{report.bytes} bytes"'
            for name, report in self.transfers.items()
        ]
        if timings:
            headers["Server-Timing"] = ", ".join(timings)
        return headers
