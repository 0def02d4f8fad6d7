"""The verifier tells the operator whether bytes cross between the engines, from the transfer stats.

Each time that it is asked it also starts a round of canaries, unless one is running: one for each pair that is in
doubt, and one for each pod that has not yet been an end of a transfer on one of its links.
"""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Iterator

from epd_connector.contracts.labels import ROLES
from epd_connector.contracts.router_config import Config
from epd_connector.contracts.routes import Verification, VerificationState
from epd_router.engine_client.engine import Engine
from epd_router.monitors.canaries import CanarySender
from epd_router.scheduling.filters import by_fingerprint
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.transfer_stats import Canary, Link, Pair, Transfer, TransferStats

MAX_IN_A_ROUND = 64
BRIEF_TIMEOUT = 8.0
_TIMED_OUT = Canary("unanswered", "timeout")
_CARGO: dict[Link, str] = {"embeddings": "embeddings", "kv": "KV cache"}

log = logging.getLogger(__name__)


class Verifier:
    """This serves `/epd/verify`."""

    def __init__(self, config: Config, endpoints: EndpointRegistry, stats: TransferStats, sender: CanarySender) -> None:
        self._config, self._endpoints, self._stats, self._sender = config, endpoints, stats, sender
        self._round: asyncio.Task[None] | None = None

    def verify(self) -> Verification:
        if not self._round or self._round.done():
            self._round = asyncio.create_task(self._send_round())
        commits = {one.name: commit for one in self._endpoints.joined if (commit := _commit_of(one))}
        return Verification(*self._state(), self._endpoints.names(), commits)

    async def close(self) -> None:
        if self._round:
            self._round.cancel()
            await asyncio.wait([self._round])

    def _state(self) -> tuple[VerificationState, str]:
        pairs = [pair for _, pair in sorted(self._stats.pairs.items())]
        # A pair that a canary has confirmed comes first, since a request's report cannot tell its encoders apart.
        for pair in sorted(pairs, key=lambda pair: not pair.canary or pair.canary.kind == "crossed"):
            if reason := pair.failure(time.monotonic()):
                return "failing", f"Transfers of {_describe(pair)} keep failing ({reason})"
        if reason := self._obstacle():
            return "pending", reason
        unproven = {(link, one.name) for link, *pools in self._links() for one in self._unproven(link, *pools)}
        for pair in pairs:
            if pair.canary and unproven & {(pair.link, pair.producer.name), (pair.link, pair.consumer.name)}:
                if pair.is_refused:
                    refusal = f"The engines refuse every canary for {_CARGO[pair.link]} ({pair.canary.reason})"
                    return "unverifiable", f"{refusal}, and no request has shown that bytes cross"
                if pair.canary.kind == "unanswered":
                    return "pending", f"A canary for {_describe(pair)} got no answer ({pair.canary.reason})"
        if unproven:
            return "pending", "Waiting for bytes to cross every link of every pod"
        return "verified", "Bytes have crossed every link of every pod"

    def _obstacle(self) -> str | None:
        """Return why some link cannot be tried as the pods stand."""
        endpoints, roles = self._endpoints, self._config.roles
        if not endpoints.is_listed:
            return "The router has not listed the pods yet"
        if endpoints.keyless:
            return f"The router cannot read the cache key of {min(endpoints.keyless)} yet"
        if waiting := endpoints.undescribed():
            return f"Pod {min(one.name for one in waiting)} has not told the router what it serves yet"
        if empty := roles - {one.role for one in endpoints.joined}:
            return f"The {min(empty, key=ROLES.index)} pool has no ready pod"
        if any(set(filter(group.get, group)) != roles for group in by_fingerprint(endpoints.joined)):
            return "Some pods have no peer with their fingerprint, key and weights, as during a rollout"
        return None

    def _links(self) -> Iterator[tuple[Link, list[Engine], list[Engine]]]:
        """Yield the links of each complete group, with one data rank of each producer and consumer pod."""
        for group in by_fingerprint(one for one in self._endpoints.joined if not one.rank):
            if set(filter(group.get, group)) == self._config.roles:
                if group["encoder"]:
                    yield "embeddings", group["encoder"], group["prefill"] or group["decode"]
                if group["prefill"]:
                    yield "kv", group["prefill"], group["decode"]

    def _unproven(self, link: Link, *pools: list[Engine]) -> list[Engine]:
        crossed = (name for name, pair in self._stats.pairs.items() if name[0] == link and pair.has_crossed)
        proven = {pod for name in crossed for pod in name[1:]}
        return [engine for pool in pools for engine in pool if engine.name not in proven]

    async def _send_round(self) -> None:
        due = [pair for pair in self._stats.pairs.values() if pair.in_doubt]
        for link, producers, consumers in self._links():
            for one, other in itertools.zip_longest(self._unproven(link, producers), self._unproven(link, consumers)):
                transfer = Transfer(link, [one or random.choice(producers)], other or random.choice(consumers))
                due += [pair for pair, _ in self._stats.pairs_of(transfer) if not pair.in_doubt]
        due = [pair for pair in due if not pair.is_refused]
        try:
            for pair in random.sample(due, min(len(due), MAX_IN_A_ROUND)):
                if pair.producer in self._endpoints.usable and pair.consumer in self._endpoints.usable:
                    await self._send(pair)
        except Exception:
            log.exception("A canary failed in the router")

    async def _send(self, pair: Pair) -> None:
        # Waiting out a dropped connection would hide that the fault has ended, but a queue must be waited out.
        is_brief = pair.failure(time.monotonic()) and pair.canary != _TIMED_OUT
        try:
            async with asyncio.timeout(BRIEF_TIMEOUT if is_brief else self._config.limits.request_timeout):
                canary = await self._sender.send(pair)
        except TimeoutError:
            canary = _TIMED_OUT
        if canary.kind in ("crossed", "failed"):
            pair.add(time.monotonic(), canary.reason, is_proof=True)
        if canary != pair.canary:
            log.info("A canary for %s: %s", _describe(pair), " ".join(filter(None, canary)))
        pair.canary = canary


def _commit_of(engine: Engine) -> str | None:
    """Return the commit that an engine has loaded. When its call to the hub fails, vLLM goes on with the branch."""
    loaded, revision = engine.description.loaded, engine.moving_revision
    return loaded.commit or ("unknown" if revision and loaded.weights in (revision, f"{revision}@main") else None)


def _describe(pair: Pair) -> str:
    return f"{_CARGO[pair.link]} from {pair.producer.name} to {pair.consumer.name}"
