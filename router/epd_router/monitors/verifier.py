"""Answers the operator from the evidence, and sends canaries where that is lacking or bad."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from epd_connector.contracts.router_api import Verification
from epd_router.cluster import Cluster
from epd_router.engine_client.engine import Engine
from epd_router.monitors.canaries import Canaries, Result
from epd_router.monitors.links import Span, by_fingerprint, gap, spans
from epd_router.monitors.pair import IN_A_ROW, Pair
from epd_router.state.transfer_stats import Link, PairName

MAX_IN_A_ROUND = 64
PAUSE = 0.05
PAUSE_AFTER_FAILURE = 1.0
BRIEF_PATIENCE = 8.0
_BRIEF_IN_A_ROW = 5
_CARGO: dict[Link, str] = {"embeddings": "embeddings", "kv": "KV cache"}

Target = tuple[Link, Engine, Engine]

log = logging.getLogger(__name__)


@dataclass
class _Tried:
    """A pair's last canary."""

    at: float = 0.0
    result: Result | None = None
    abandoned: int = 0


class Verifier:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._evidence, self._roster = cluster, cluster.evidence, cluster.endpoints
        self._canaries = Canaries(cluster)
        self._tried: dict[PairName, _Tried] = {}
        self._round: asyncio.Task[None] | None = None
        self._roster.on_leave.append(self._forget)

    def verify(self) -> Verification:
        if not self._round or self._round.done():
            self._round = asyncio.create_task(self._send_round())
        commits = {one.name: commit for one in self._roster.every_engine() if (commit := _commit_of(one))}
        return msgspec.structs.replace(self._judge(self._roster.names()), commits=commits)

    def _judge(self, pods: list[str]) -> Verification:
        if failure := self._failure():
            return Verification("failing", failure, pods)
        if reason := self._gap():
            return Verification("pending", reason, pods)
        if unproven := [(span.link, pod) for span in self._spans() for pod in self._outside(span, self._has_crossed)]:
            return self._explain(unproven, pods)
        if self._cluster.config.roles == {"decode"}:
            return Verification("verified", "There is one pool, so nothing needs to be transferred", pods)
        return Verification("verified", "Bytes have crossed every link of every pod", pods)

    async def close(self) -> None:
        if self._round:
            self._round.cancel()
            await asyncio.wait([self._round])

    def _failure(self) -> str | None:
        """A pair that canaries have confirmed comes first: a request's report cannot tell its encoders apart."""
        now = time.monotonic()
        failing = [
            (not one.broken, name, why) for name, one in self._evidence.pairs.items() if (why := one.failure(now))
        ]
        if not failing:
            return None
        _, name, reason = min(failing)
        return f"Transfers of {_describe(name)} keep failing ({reason})"

    def _gap(self) -> str | None:
        if not self._roster.is_listed:
            return "The router has not listed the pods yet"
        if self._roster.keyless:
            return f"The router cannot read the cache key of {min(self._roster.keyless)} yet"
        if waiting := self._roster.undescribed():
            return f"Pod {min(one.name for one in waiting)} has not told the router what it serves yet"
        return gap(by_fingerprint(self._roster.every_engine()), self._cluster.config.roles)

    def _explain(self, unproven: list[tuple[Link, str]], pods: list[str]) -> Verification:
        lacking = set(unproven)
        results = sorted(
            (tried.result.kind, name, tried.result.reason)
            for name, tried in self._tried.items()
            if tried.result and lacking & {(name[0], name[1]), (name[0], name[2])}
        )
        for kind, name, reason in results:
            if kind == "refused":
                message = f"The engines refuse every canary for {_CARGO[name[0]]} ({reason}), and no request has shown"
                return Verification("unverifiable", f"{message} that bytes cross", pods)
            if kind == "unanswered":
                return Verification("pending", f"A canary for {_describe(name)} got no answer ({reason})", pods)
        return Verification("pending", "Waiting for bytes to cross every link of every pod", pods)

    def _spans(self) -> Iterator[Span]:
        return spans(by_fingerprint(self._roster.every_engine()), self._cluster.config.roles)

    def _outside(self, span: Span, counts: Callable[[PairName, Pair], bool]) -> set[str]:
        """The span's pods that are in no pair that counts."""
        pods = {engine.name for engine in span.producers + span.consumers}
        pairs = [(name, pair) for name, pair in self._evidence.pairs.items() if name[0] == span.link]
        return pods - {pod for name, pair in pairs if pods >= set(name[1:]) and counts(name, pair) for pod in name[1:]}

    def _has_crossed(self, _: PairName, pair: Pair) -> bool:
        return pair.has_crossed

    def _is_refused(self, name: PairName) -> bool:
        result = self._tried.get(name, _Tried()).result
        return result is not None and result.kind == "refused"

    async def _send_round(self) -> None:
        sent: Counter[PairName] = Counter()
        try:
            while len(sent) < MAX_IN_A_ROUND and (target := self._to_recheck(sent) or self._to_prove(sent)):
                result = await self._send(target)
                # Only a failure that is still to be confirmed gets another canary in the same round.
                is_open = result.kind == "failed" and not self._evidence.pair(*target).broken
                sent[_name(target)] += 1 if is_open else IN_A_ROW
                await asyncio.sleep(PAUSE_AFTER_FAILURE if is_open else PAUSE)
        except Exception:
            log.exception("A canary failed in the router")

    def _to_recheck(self, sent: Counter[PairName]) -> Target | None:
        due = [
            (name[0], *pair.ends)
            for name, pair in self._evidence.pairs.items()
            if pair.in_doubt and sent[name] < IN_A_ROW and not self._is_refused(name)
        ]
        return min(filter(self._is_usable, due), key=self._last_tried, default=None)

    def _to_prove(self, sent: Counter[PairName]) -> Target | None:
        def is_seen_to(name: PairName, pair: Pair) -> bool:
            return pair.has_crossed or pair.in_doubt or name in sent or self._is_refused(name)

        for span in self._spans():
            if not (lacking := self._outside(span, is_seen_to)):
                continue
            worth = {
                target: gain
                for producer, consumer in itertools.product(span.producers, span.consumers)
                if (gain := (producer.name in lacking) + (consumer.name in lacking))
                and self._is_usable(target := (span.link, producer, consumer))
            }
            if worth:
                return min(worth.items(), key=lambda one: (self._last_tried(one[0]), -one[1]))[0]
        return None

    def _is_usable(self, target: Target) -> bool:
        return self._roster.left_out.isdisjoint(_name(target)[1:])

    def _last_tried(self, target: Target) -> float:
        return tried.at if (tried := self._tried.get(_name(target))) else 0.0

    async def _send(self, target: Target) -> Result:
        pair, tried = self._evidence.pair(*target), self._tried.setdefault(_name(target), _Tried())
        tried.at = time.monotonic()
        try:
            async with asyncio.timeout(self._patience(pair, tried)):
                result = await self._canaries.send(*target)
            tried.abandoned = 0
        except TimeoutError:
            result = Result("unanswered", "timeout")
            tried.abandoned += 1
        if result.kind == "crossed":
            pair.crossed()
        elif result.kind == "failed":
            pair.canary_failed(result.reason)
        if result != tried.result:
            log.info("A canary for %s: %s", _describe(_name(target)), " ".join(filter(None, result)))
        tried.result = result
        return result

    def _patience(self, pair: Pair, tried: _Tried) -> float:
        """Waiting out a dropped connection would hide that the fault has ended, but a queue must be waited out."""
        is_idle = not any(map(self._cluster.load.of, pair.ends))
        if pair.broken and is_idle and (tried.abandoned + 1) % (_BRIEF_IN_A_ROW + 1):
            return BRIEF_PATIENCE
        return self._cluster.config.limits.request_timeout

    def _forget(self, pod: str) -> None:
        self._tried = {name: tried for name, tried in self._tried.items() if pod not in name[1:]}


def _commit_of(engine: Engine) -> str | None:
    """When its call to the hub fails, vLLM goes on with the branch's name, and such a pod gets no peer."""
    loaded, revision = engine.description.loaded, engine.moving_revision
    return loaded.commit or ("unknown" if revision and loaded.weights in (revision, f"{revision}@main") else None)


def _name(target: Target) -> PairName:
    return target[0], target[1].name, target[2].name


def _describe(name: PairName) -> str:
    return f"{_CARGO[name[0]]} from {name[1]} to {name[2]}"
