"""A consuming scheduler's account of which items its ranks hold, and for which requests.

All decisions about memory are made here, once, so that the ranks cannot disagree. An item counts as present only when
every rank has it, because vLLM cannot survive a load that fails.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.handoff import Offer, Peer
from epd_connector.contracts.metrics import Outcome, Stats, first_failure
from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder.claims import Claim, Search
from epd_connector.encoder.orders import ConsumerOrders, Fetch

_ABOUT_THE_PEER = frozenset({Reason.PEER_LOST, Reason.TIMEOUT})


class _State(Enum):
    """QUEUED -> FETCHING -> READY. A failed fetch goes back to QUEUED if another offer is left."""

    QUEUED = auto()
    FETCHING = auto()
    READY = auto()


@dataclass(eq=False)
class _Item:
    rows: int
    offer: Offer | Search
    state: _State = _State.QUEUED
    size: int = 0
    claims: list[Claim] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


class Ledger:
    def __init__(
        self, settings: EncoderCacheSettings, ranks: int, release: Callable[[Offer], None], stats: Stats
    ) -> None:
        self._settings, self._ranks, self._release, self._stats = settings, ranks, release, stats
        self._items: dict[str, _Item] = {}
        self._queued: dict[str, _Item] = {}  # oldest first
        self._spare: dict[str, _Item] = {}  # ready and unclaimed, least recently used first
        self._orders = ConsumerOrders()
        self._fetching = 0
        self.used = 0

    @property
    def pinned(self) -> int:
        return len(self._items) - len(self._spare)

    @property
    def busy(self) -> bool:
        """Whether the workers have something to hear or to say, even with no request left."""
        return bool(self._fetching or self._orders.drop)

    def has(self, identifier: str) -> bool:
        item = self._items.get(identifier)
        return item is not None and item.state is _State.READY

    def conflicts(self, claim: Claim) -> bool:
        """Whether the identifier already names other media."""
        item = self._items.get(claim.identifier)
        return item is not None and item.rows != claim.rows

    def add(self, claims: Iterable[Claim]) -> None:
        """All of one request's claims. Its items must fit the buffer together, as it waits for all of them."""
        room = self._settings.buffer_size
        for claim in claims:
            item = self._items.get(claim.identifier)
            offer = item.offer if item else claim.offer
            if offer is None:
                self._settle(claim, claim.failure or Reason.NOT_OFFERED)
            elif offer.size > room:
                self._stats.count("failures", Reason.TOO_LARGE)
                self._settle(claim, Reason.TOO_LARGE)
            else:
                room -= offer.size
                self._join(claim, item or self._queue(claim.identifier, _Item(claim.rows, offer)))

    def remove(self, claim: Claim) -> None:
        if claim.pending:
            self._settle(claim)
        item = self._items.get(claim.identifier)
        if item is None or claim not in item.claims:
            return
        item.claims.remove(claim)
        if not item.claims and item.state is _State.READY:
            self._spare[claim.identifier] = item
        elif not item.claims and item.state is _State.QUEUED:
            del self._items[claim.identifier], self._queued[claim.identifier]

    def still_waiting(self, claim: Claim) -> bool:
        """For a pending claim that holds up its request. A wait for room ends after the transfer timeout."""
        now = time.monotonic()
        if claim.blocked_since is None:
            claim.blocked_since = now
        if claim.identifier in self._queued and now - claim.blocked_since > self._settings.transfer_timeout:
            self._stats.count("failures", Reason.BUFFER_FULL)
            self._settle(claim, Reason.BUFFER_FULL)
            self.remove(claim)
        return claim.pending

    def load(self, identifier: str) -> None:
        self._orders.load.append(identifier)

    def take_orders(self, patience: float = 0.0) -> ConsumerOrders:
        """Items leave only here, so that an answer of `has` holds for the whole of a scheduling pass."""
        # A request that is held up goes before a decode engine's prefetches.
        for identifier, item in sorted(self._queued.items(), key=lambda pair: not _holds_up_a_request(pair[1])):
            if not self._make_room(item.offer.size):
                break
            del self._queued[identifier]
            item.state, item.size = _State.FETCHING, item.offer.size
            self.used += item.size
            self._fetching += 1
            self._orders.fetch.append(_fetch(identifier, item))
            if _holds_up_a_request(item):
                self._orders.patience = patience
        # Room may not come until long answers end, and meanwhile these leases would fill the encoder for everyone.
        for item in self._queued.values():
            for claim in item.claims:
                if claim.prefetch and claim.blocked_since is None:
                    self._end_lease(claim)
        orders, self._orders = self._orders, ConsumerOrders()
        return orders

    def record(self, outcome: Outcome) -> None:
        item = self._items[outcome.name]
        item.outcomes.append(outcome)
        if len(item.outcomes) < self._ranks:
            return
        self._fetching -= 1
        if failure := first_failure(item.outcomes):
            self._fail(outcome.name, failure)
            return
        self.used += outcome.bytes - item.size  # the size was a forecast
        item.state, item.size = _State.READY, outcome.bytes
        for claim in item.claims:
            claim.received = Outcome(outcome.name, item.size * self._ranks, max(each.seconds for each in item.outcomes))
            self._settle(claim)
        if not item.claims:
            self._spare[outcome.name] = item

    def clear(self) -> None:
        """Forget every item that no request has claimed."""
        for identifier in list(self._spare):
            self._drop(identifier)

    def _queue(self, identifier: str, item: _Item) -> _Item:
        self._items[identifier] = self._queued[identifier] = item
        return item

    def _join(self, claim: Claim, item: _Item) -> None:
        item.claims.append(claim)
        claim.pending = True
        if item.state is _State.READY:
            self._spare.pop(claim.identifier, None)
            self._stats.count("hits")
            self._settle(claim)

    def _settle(self, claim: Claim, failure: Reason | None = None) -> None:
        claim.pending, claim.failure = False, failure
        self._end_lease(claim)

    def _end_lease(self, claim: Claim) -> None:
        if isinstance(claim.offer, Offer) and claim.ends_lease:
            claim.ends_lease = False
            self._release(claim.offer)

    def _fail(self, identifier: str, failure: Reason) -> None:
        """Requests that came with another offer still get their turn, unless it is from the peer that is away."""
        failed = self._drop(identifier)
        for claim in failed.claims:
            offer = claim.offer
            is_away = failure in _ABOUT_THE_PEER and _peer_of(offer) == _peer_of(failed.offer)
            if not isinstance(offer, Offer) or offer == failed.offer or is_away:
                self._settle(claim, failure)
            else:
                self._join(claim, self._items.get(identifier) or self._queue(identifier, _Item(claim.rows, offer)))

    def _make_room(self, size: int) -> bool:
        while self.used + size > self._settings.buffer_size:
            if not self._spare:
                return False
            self._drop(next(iter(self._spare)))
        return True

    def _drop(self, identifier: str) -> _Item:
        item = self._items.pop(identifier)
        self._spare.pop(identifier, None)
        self.used -= item.size
        self._orders.drop.append(identifier)
        return item


def _peer_of(offer: Offer | Search | None) -> Peer | None:
    return offer.peer if isinstance(offer, Offer) else None


def _fetch(identifier: str, item: _Item) -> Fetch:
    others = item.offer.peers if isinstance(item.offer, Search) else ()
    return Fetch(identifier, _peer_of(item.offer), item.rows, others)


def _holds_up_a_request(item: _Item) -> bool:
    return any(claim.blocked_since is not None for claim in item.claims)
