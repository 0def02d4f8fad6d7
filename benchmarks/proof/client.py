"""Streams a simulated workload to timed engines, as the simulator's own clients would send it."""

import asyncio
import json
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress

import aiohttp

from epd_simulator.router import REFUSED, Outcome
from epd_simulator.workloads import Session
from rig.asking import CHAT, Endpoint
from rig.timed_model import bodies

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
FALLBACK = "fallback"
"""The path of a request for which an engine did the work of a stage that failed."""


class Client:
    """Its clock and its outcomes have the simulator's milliseconds, so the stretch is taken out."""

    def __init__(self, routers: Sequence[Endpoint], stretch: float) -> None:
        """Each request goes to any of the routers, with its tenant's name as its key."""
        self._routers, self._seconds, self._start = routers, stretch / 1000, 0.0
        self._random = random.Random(0)

    def run(self, sessions: Sequence[Session], until: float | None = None) -> list[Outcome]:
        """Hang up after `until` milliseconds. A request that has had no token by then has an infinite TTFT."""
        return asyncio.run(self._run(sessions, until))

    async def _run(self, sessions: Sequence[Session], until: float | None) -> list[Outcome]:
        prepared = [[json.dumps(body | _STREAMED).encode() for body in bodies(session)] for session in sessions]
        connector = aiohttp.TCPConnector(limit=0, socket_factory=lambda _: self._routers[0].network.new_socket())
        outcomes = list[Outcome]()

        async def converse(session: Session, its_bodies: list[bytes]) -> None:
            due = 1000 * session.start
            for turn, (request, body) in enumerate(zip(session.requests, its_bodies, strict=True)):
                await asyncio.sleep((due - self._now()) * self._seconds)
                if turn and self._now() > 1000 * sessions[-1].start:
                    return
                outcomes.append(outcome := Outcome(request, self._now(), math.inf, math.inf))
                await self._ask(http, outcome, body)
                due = outcome.arrival + 1000 * session.interval

        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
            self._start = time.monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    asyncio.gather(*map(converse, sessions, prepared)), until and until * self._seconds
                )
        return outcomes

    def _now(self) -> float:
        return (time.monotonic() - self._start) / self._seconds

    async def _ask(self, http: aiohttp.ClientSession, outcome: Outcome, body: bytes) -> None:
        request, first, usage = outcome.request, 0.0, {}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {request.tenant}"}
        async with http.post(self._random.choice(self._routers).url + CHAT, data=body, headers=headers) as response:
            if response.status == 429:
                outcome.path = REFUSED
                return
            outcome.path = _path(response.headers["x-epd-route"])
            if response.status != 200:
                raise RuntimeError(f"The router responded with {response.status}: {await response.text()}")
            async for line in response.content:
                first = first or self._now()  # vLLM sends nothing before the first token
                outcome.ttft = first - outcome.arrival
                if b'"prompt_tokens"' in line:
                    usage = json.loads(line.removeprefix(b"data:"))["usage"]
        outcome.tpot = (self._now() - first) / max(1, request.output - 1)
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (request.prompt.tokens, request.output):
            raise RuntimeError(
                f"A request of {request.prompt.tokens} and {request.output} tokens had the usage {usage}"
            )
        outcome.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def _path(route: str) -> str:
    if FALLBACK in route:
        return FALLBACK
    has_encoder = "encode=remote" in route or "encode=cached" in route
    return ("E/" if has_encoder else "") + ("P/D" if "prefill=remote" in route else "PD")
