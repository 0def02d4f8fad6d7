"""Streams a simulated workload to timed engines, as the simulator's own clients would send it."""

import asyncio
import json
import time
from collections.abc import Sequence

import aiohttp

from epd_simulator.router import Outcome
from epd_simulator.workloads import Request, Session
from rig.asking import CHAT, Endpoint
from rig.timed_model import bodies

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
FALLBACK = "fallback"
"""The path of a request for which an engine did the work of a stage that failed."""


class Client:
    """Its clock and its outcomes have the simulator's milliseconds, so the stretch is taken out."""

    def __init__(self, router: Endpoint, stretch: float) -> None:
        self._router, self._seconds, self._start = router, stretch / 1000, 0.0

    def run(self, sessions: Sequence[Session]) -> list[Outcome]:
        return asyncio.run(self._run(sessions))

    async def _run(self, sessions: Sequence[Session]) -> list[Outcome]:
        prepared = [[json.dumps(body | _STREAMED).encode() for body in bodies(session)] for session in sessions]
        connector = aiohttp.TCPConnector(limit=0, socket_factory=lambda _: self._router.network.new_socket())
        headers, outcomes = {"Content-Type": "application/json"}, list[Outcome]()

        async def converse(session: Session, its_bodies: list[bytes]) -> None:
            due = 1000 * session.start
            for turn, (request, body) in enumerate(zip(session.requests, its_bodies, strict=True)):
                await asyncio.sleep((due - self._now()) * self._seconds)
                if turn and self._now() > 1000 * sessions[-1].start:
                    return
                outcomes.append(outcome := await self._ask(http, request, body))
                due = outcome.arrival + 1000 * session.interval

        async with aiohttp.ClientSession(self._router.url, connector=connector, headers=headers) as http:
            self._start = time.monotonic()
            await asyncio.gather(*map(converse, sessions, prepared))
        return outcomes

    def _now(self) -> float:
        return (time.monotonic() - self._start) / self._seconds

    async def _ask(self, http: aiohttp.ClientSession, request: Request, body: bytes) -> Outcome:
        outcome, first, usage = Outcome(request, self._now()), 0.0, {}
        async with http.post(CHAT, data=body) as response:
            if response.status != 200:
                raise RuntimeError(f"The router responded with {response.status}: {await response.text()}")
            async for line in response.content:
                first = first or self._now()  # vLLM sends nothing before the first token
                if b'"prompt_tokens"' in line:
                    usage = json.loads(line.removeprefix(b"data:"))["usage"]
        outcome.ttft, outcome.tpot = first - outcome.arrival, (self._now() - first) / max(1, request.output - 1)
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (request.prompt.tokens, request.output):
            raise RuntimeError(
                f"A request of {request.prompt.tokens} and {request.output} tokens had the usage {usage}"
            )
        outcome.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        outcome.path = _path(response.headers["x-epd-route"])
        return outcome


def _path(route: str) -> str:
    if FALLBACK in route:
        return FALLBACK
    has_encoder = "encode=remote" in route or "encode=cached" in route
    return ("E/" if has_encoder else "") + ("P/D" if "prefill=remote" in route else "PD")
