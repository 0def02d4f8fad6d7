"""What became of one request, for its answer's headers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from epd_connector.handoff import Report
from epd_router.settings import Stage

Route = Literal["none", "cached", "remote", "local", "fallback"]


class Trace:
    def __init__(self) -> None:
        self.encode: Route = "none"
        self.prefill: Route = "none"
        self.seconds: dict[Stage, float] = {}
        self.fallbacks: dict[Stage, str] = {}
        """Why another engine did a stage's work."""
        self.transfers: dict[Literal["embeddings", "kv"], Report] = {}

    @contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start

    def start_attempt(self) -> None:
        """The route describes the attempt that answers, while the times add up over all of them."""
        self.fallbacks.clear()
        self.transfers.clear()

    def headers(self) -> dict[str, str]:
        encode = "fallback" if "encode" in self.fallbacks else self.encode
        # Without decode there is no handoff, so the answer must not pass for a disaggregated one.
        prefill = "fallback" if self.fallbacks.keys() & {"prefill", "decode"} else self.prefill
        headers = {"x-epd-route": f"encode={encode},prefill={prefill}"}
        timings = [f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in self.seconds.items()]
        timings += [
            f'{name};dur={report.seconds * 1000:.1f};desc="{report.bytes} bytes"'
            for name, report in self.transfers.items()
        ]
        if timings:
            headers["Server-Timing"] = ", ".join(timings)
        return headers
