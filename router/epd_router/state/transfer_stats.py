"""Transfer stats say, for each pair of pods, whether bytes have crossed and whether they keep failing to.

- A pair is failing when most of its transfers, and at least three, have failed for 5 s.
- It clears when bytes have crossed again and most of its transfers have worked for 20 s.

Requests and canaries count alike. One lost transfer is too few, and the requests that one eviction fails are too brief.
"""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from epd_connector.contracts.handoff import Report
from epd_router.engine_client.engine import Engine
from epd_router.state.endpoints import EndpointRegistry

FEWEST_FAILURES = 3
FAILS_AFTER = 5.0
CLEARS_AFTER = 20.0
_MOST_EXCESS = 10

Link = Literal["embeddings", "kv"]


class Transfer(NamedTuple):
    """A transfer is what one request moves over one link."""

    link: Link
    producers: Collection[Engine]
    consumer: Engine


class Canary(NamedTuple):
    """This is the result of a test request. One that is refused or unanswered says nothing about the link."""

    kind: Literal["crossed", "failed", "refused", "unanswered"]
    reason: str = ""


@dataclass
class Pair:
    """This is the record of one link between two pods."""

    link: Link
    producer: Engine
    consumer: Engine
    """These two are the data ranks that last failed, as each has ports of its own."""
    has_crossed: bool = False
    in_doubt: bool = False
    """Whether something has failed since bytes last crossed."""
    _excess: int = 0
    """By how many the failures outnumber the transfers that worked, since they began to."""
    _excess_since: float = 0.0
    _bad_at: float = 0.0
    _failure: str | None = None
    canary: Canary | None = None
    """The result of the last."""

    @property
    def is_refused(self) -> bool:
        """Whether the model takes no canary, so that only requests can tell."""
        return self.canary is not None and self.canary.kind == "refused"

    def add(self, now: float, failure: str | None = None, *, is_proof: bool = False) -> None:
        """Count a transfer. One that worked proves nothing if a cache may have served it."""
        self.failure(now)
        if not failure:
            self._excess = max(0, self._excess - 1)
            self.has_crossed |= is_proof
            self.in_doubt &= not (is_proof or self.is_refused)
            return
        if not self._excess:
            self._excess_since = now
        self._excess, self.in_doubt = min(_MOST_EXCESS, self._excess + 1), True
        if self._excess >= FEWEST_FAILURES or not self._failure:
            self._bad_at = now
        if self._excess >= FEWEST_FAILURES and now - self._excess_since >= FAILS_AFTER:
            self._failure = self._failure or failure

    def failure(self, now: float) -> str | None:
        """Return why the pair is failing, if it is. The reason stays the first, as each change is a status write."""
        if not self.in_doubt and now - self._bad_at >= CLEARS_AFTER:
            self._failure, self._excess = None, 0
        return self._failure


class TransferStats:
    """This keeps each pair's record for as long as both pods are in the endpoint registry."""

    def __init__(self, endpoints: EndpointRegistry, shared_storage: bool) -> None:
        self._endpoints, self._shared_storage = endpoints, shared_storage
        self.pairs: dict[tuple[Link, str, str], Pair] = {}
        endpoints.on_leave.append(self._forget)

    def add(self, transfer: Transfer, failure: str | None = None, *, is_proof: bool = False) -> None:
        if failure:
            self.doubt(transfer)
        for pair, _ in self.pairs_of(transfer):
            pair.add(time.monotonic(), failure, is_proof=is_proof)

    def add_report(self, transfer: Transfer, report: Report) -> None:
        """Count a consumer's report. It sums over the items, and includes what shared storage gave."""
        if report.failure or report.bytes:
            is_proof = len(transfer.producers) == 1 and not (transfer.link == "embeddings" and self._shared_storage)
            self.add(transfer, report.failure, is_proof=is_proof)

    def doubt(self, transfer: Transfer) -> None:
        """Ask for a canary, because the consumer failed for want of bytes or for a reason of its own."""
        for pair, producer in self.pairs_of(transfer):
            pair.producer, pair.consumer, pair.in_doubt = producer, transfer.consumer, True

    def pairs_of(self, transfer: Transfer) -> Iterator[tuple[Pair, Engine]]:
        """Yield each producer with its record, unless it or the consumer has left."""
        link, producers, consumer = transfer
        for producer in producers:
            if producer in self._endpoints.joined and consumer in self._endpoints.joined:
                if (name := (link, producer.name, consumer.name)) not in self.pairs:
                    self.pairs[name] = Pair(link, producer, consumer)
                yield self.pairs[name], producer

    def _forget(self, pod: str) -> None:
        self.pairs = {name: pair for name, pair in self.pairs.items() if pod not in name[1:]}
