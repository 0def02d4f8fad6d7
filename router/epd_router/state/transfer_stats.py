"""The transfers that this router has seen, by pair of pods, for as long as both are listed."""

import re
import time
from collections.abc import Collection
from typing import Literal

from epd_connector.contracts.handoff import Report
from epd_router.engine_client.engine import Engine
from epd_router.monitors.pair import Pair
from epd_router.state.endpoints import EndpointRegistry

Link = Literal["embeddings", "kv"]
PairName = tuple[Link, str, str]
"""The link, the producer's pod and the consumer's."""

_LABEL = re.compile(r"[a-z_]{1,32}")


def as_label(reason: str) -> str:
    """An engine's word goes into metrics and status only if it looks like a reason."""
    return reason if _LABEL.fullmatch(reason) else "recomputed"


class TransferStats:
    def __init__(self, endpoints: EndpointRegistry, shared_storage: bool) -> None:
        self._roster, self._shared_storage = endpoints, shared_storage
        self.pairs: dict[PairName, Pair] = {}
        endpoints.on_leave.append(self._forget)

    def pair(self, link: Link, producer: Engine, consumer: Engine) -> Pair:
        """If either has left, one that nobody else sees."""
        name = link, producer.name, consumer.name
        if not (self._roster.has(producer) and self._roster.has(consumer)):
            return Pair(producer, consumer)
        return self.pairs.get(name) or self.pairs.setdefault(name, Pair(producer, consumer))

    def reported(self, link: Link, producers: Collection[Engine], consumer: Engine, report: Report) -> None:
        """A report sums over a request's items, and counts what shared storage gave in an encoder's place."""
        if report.failure:
            self.failed(link, producers, consumer, as_label(report.failure))
        elif report.bytes:
            is_proof = len(producers) == 1 and not (link == "embeddings" and self._shared_storage)
            for producer in producers:
                (pair := self.pair(link, producer, consumer)).request_passed()
                if is_proof:
                    pair.crossed()

    def passed(self, link: Link, producers: Collection[Engine], consumer: Engine) -> None:
        """Without a report, this may have been a cache hit."""
        for producer in producers:
            self.pair(link, producer, consumer).request_passed()

    def doubt(self, link: Link, producers: Collection[Engine], consumer: Engine) -> None:
        """The consumer failed a request, for want of bytes or for a reason of its own."""
        for producer in producers:
            pair = self.pair(link, producer, consumer)
            pair.ends, pair.in_doubt = (producer, consumer), True

    def failed(self, link: Link, producers: Collection[Engine], consumer: Engine, reason: str) -> None:
        for producer in producers:
            pair = self.pair(link, producer, consumer)
            pair.ends = producer, consumer
            pair.request_failed(reason, time.monotonic())

    def _forget(self, pod: str) -> None:
        self.pairs = {name: pair for name, pair in self.pairs.items() if pod not in name[1:]}
