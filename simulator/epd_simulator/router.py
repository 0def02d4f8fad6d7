"""The simulated router takes a request through the director's steps, with the real scheduler and load tracker."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import simpy
from msgspec import Struct
from msgspec.structs import replace

from epd_connector.contracts.router_config import Limits, Slo, Split, Stage
from epd_router.engine_client.engine import Engine as Endpoint
from epd_router.flowcontrol.fair_queue import Ticket, patience
from epd_router.prediction.cache_index import CacheIndex
from epd_router.prediction.ledger import Called, EncoderCalled, Ended, Event, FirstToken, Ledger
from epd_router.prediction.load import LoadTracker
from epd_router.prediction.prompt import PromptItem
from epd_router.scheduling import scheduler
from epd_router.scheduling.filters import by_fingerprint
from epd_router.scheduling.jitter import HEARD_WITHIN, Jitter
from epd_router.scheduling.types import Group, Load, SchedulingRequest, SchedulingResult, Turn
from epd_router.state.encoder_cache_index import SHARE_OF_THE_BUFFER, TRUSTED_FOR
from epd_simulator.hardware import Hardware
from epd_simulator.queue import Queue
from epd_simulator.workloads import Request

REFUSED = "refused"
"""The path of a request that the queue did not take. Its times are infinite."""
_TEXT: frozenset[Stage] = frozenset({"prefill", "decode"})
_MEDIA: frozenset[Stage] = frozenset({"encode", "prefill", "decode"})

Schedule = Callable[[SchedulingRequest, Sequence[Group], Load], SchedulingResult | None]
Steps = Generator[simpy.Event, Any, None]


class Policy(Struct, frozen=True):
    """This is how the routers are configured. A baseline brings a `schedule` of its own."""

    split: Split = "auto"
    slo: Slo = Slo()
    routers: int = 1
    schedule: Schedule = scheduler.schedule
    queues: bool = True
    """Whether requests wait in the router while the engines are full."""


class Outcome(Struct):
    """This is what became of one request. Times are in milliseconds."""

    request: Request
    arrival: float
    ttft: float = 0.0
    tpot: float = 0.0
    cached: int = 0
    """The tokens that the engine which computed the prompt found in its cache."""
    path: str = ""


class Router:
    """This is one router. Its peers hear of its calls `HEARD_WITHIN` later."""

    def __init__(
        self,
        environment: simpy.Environment,
        hardware: Hardware,
        servers: Mapping[Endpoint, Any],
        policy: Policy,
        seed: int,
    ) -> None:
        self._environment, self._servers, self._policy = environment, servers, policy
        self._groups, self._random = by_fingerprint(servers), random.Random(seed)
        self.tracker, self._in_flight, self._calls = LoadTracker(), Counter[Endpoint](), itertools.count()
        self._dry_run = hardware.call_time
        self._targets = {endpoint.target: endpoint for endpoint in servers}
        self._ledger, self._peers = self._new_ledger(), list[Ledger]()
        self._buffer_tokens = hardware.buffer_bytes // hardware.model.embedding_bytes
        trusted = self._buffer_tokens // SHARE_OF_THE_BUFFER
        self._offered = {encoder: CacheIndex(trusted) for encoder in self._groups[0]["encoder"]}
        self._offers: dict[str, tuple[Endpoint, float]] = {}
        self._queue, self._jitter = Queue(environment), Jitter()

    def follow(self, peer: "Router") -> None:
        peer._peers.append(self._new_ledger())

    def serve(self, outcome: Outcome) -> Steps:
        """Serve the outcome's request, and fill the outcome in."""
        request, environment, policy = outcome.request, self._environment, self._policy
        prompt, encoder_of = request.prompt, self._known(request.prompt.items) if self._offered else {}
        stages, seed = _MEDIA if prompt.items else _TEXT, self._random.getrandbits(32)
        asked = SchedulingRequest(
            stages,
            prompt,
            split=policy.split,
            slo=policy.slo,
            encoded=encoder_of,
            buffer_tokens=self._buffer_tokens,
            seed=seed,
        )
        if self._peers and (pause := self._jitter.longest_pause(self.tracker.time_of(prompt), environment.now)):
            yield environment.timeout(pause * self._random.random())

        def schedule(turn: Turn) -> SchedulingResult:
            nonlocal asked
            asked = replace(asked, turn=turn, elapsed=environment.now - outcome.arrival)
            return self._schedule(asked)

        result = None if self._queue.waiting else self._schedule(asked)
        if not result or (result.hold and policy.queues):
            ticket = Ticket(request.tenant, prompt.priority, prompt.tokens + self.tracker.output_of(prompt))
            most = patience(prompt.priority, policy.slo, Limits().request_timeout)
            if not (result := (yield from self._queue.take_turn(ticket, most, schedule))):
                outcome.ttft, outcome.tpot, outcome.path = math.inf, math.inf, REFUSED
                return
        if not result.encoders:
            encoder_of = {}
        elif result.encoder_of:
            encoder_of = encoder_of | dict(result.encoder_of)
            yield from self._encode(prompt.items, result.encoder_of)
            asked = replace(asked, encoded=encoder_of, keeps_encoders=True, elapsed=environment.now - outcome.arrival)
            result = self._schedule(asked)
        encoders = {item_id: self._servers[encoder] for item_id, encoder in encoder_of.items()}
        sources, has_bytes = [each.target for each in dict.fromkeys(encoder_of.values())], not encoder_of
        prefill, decode, held = result.prefill, result.decode, None
        if prefill:
            self._record(
                Called(number := next(self._calls), prefill.target, prompt, sources, has_bytes, responds=False)
            )
            held = self._servers[prefill], self._servers[prefill].call(request, encoders, responds=False)
            yield held[1].first_token
            self._record(FirstToken(number), Ended(number))
            asked, pool = replace(asked, elapsed=environment.now - outcome.arrival), self._groups[0]["decode"]
            decode = scheduler.after_prefill(asked, prefill, pool, self._load(), has_bytes=has_bytes)
        number, engine = next(self._calls), self._servers[decode]
        self._record(Called(number, decode.target, prompt, sources, has_bytes, prefill.target if prefill else ""))
        call = engine.call(request, encoders, held)
        self._in_flight[decode] += 1
        yield call.first_token
        self._record(FirstToken(number))
        first = environment.now
        yield call.end
        self._record(Ended(number, request.output))
        self._in_flight[decode] -= 1
        outcome.ttft, outcome.tpot = first - outcome.arrival, (environment.now - first) / max(1, request.output - 1)
        outcome.cached = (held[1] if held else call).cached
        outcome.path = ("E/" if encoder_of else "") + ("P/D" if prefill else "PD")

    def _schedule(self, request: SchedulingRequest) -> SchedulingResult:
        result = self._policy.schedule(request, self._groups, self._load())
        assert result
        return result

    def _load(self) -> Load:
        return Load(self.tracker, self._environment.now, self._in_flight)

    def _new_ledger(self) -> Ledger:
        return Ledger(self.tracker, lambda: self._targets)

    def _record(self, *events: Event) -> None:
        self._replay(events, [self._ledger])
        self._queue.wake_head()
        if self._peers:
            self._environment.timeout(HEARD_WITHIN).callbacks.append(lambda _: self._replay(events, self._peers))

    def _replay(self, events: Sequence[Event], ledgers: Sequence[Ledger]) -> None:
        for ledger in ledgers:
            for event in events:
                ledger.record(event, self._environment.now)

    def _known(self, items: Sequence[PromptItem]) -> dict[str, Endpoint]:
        """Return the encoders of the items whose offers the router still trusts."""
        offers = ((item.id, self._offers[item.id]) for item in items if item.id in self._offers)
        now, offered = self._environment.now, self._offered
        return {name: encoder for name, (encoder, until) in offers if until > now and name in offered[encoder].sizes}

    def _encode(self, items: Sequence[PromptItem], encoder_of: Mapping[str, Endpoint]) -> Steps:
        environment = self._environment

        def call(endpoint: Endpoint) -> Steps:
            its = [item for item in items if encoder_of.get(item.id) is endpoint]
            self._record(EncoderCalled(number := next(self._calls), endpoint.target, its))
            if len(encoder_of) > 1:
                yield environment.timeout(self._dry_run)
            yield environment.all_of([self._servers[endpoint].encode(item) for item in its])
            self._record(FirstToken(number), Ended(number))

        endpoints = dict.fromkeys(encoder_of.values())
        yield environment.all_of([environment.process(call(endpoint)) for endpoint in endpoints])
        for item in items:
            if item.id in encoder_of:
                self._offers[item.id] = encoder_of[item.id], environment.now + 1000 * TRUSTED_FOR
                self._offered[encoder_of[item.id]].add(item.id, item.tokens)
