"""The ledgers of this router and of its peers all feed one load tracker.

A peer sends its events in numbered batches. If one is missed, or the peer falls silent, its open calls are dropped,
since their ends may never come. The tracker then sees too little until those calls have ended, and never too much.
"""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from epd_connector.contracts.routes import Loaded
from epd_connector.contracts.work import Speeds, Timings
from epd_router.prediction.ledger import Event, Ledger
from epd_router.prediction.load import LoadTracker
from epd_router.prediction.work_meter import WorkMeter
from epd_router.state.endpoints import EndpointRegistry

SILENT_AFTER = 5000.0
MAX_PEERS = 64


def now() -> float:
    """Return the time as `prediction/` takes it, in milliseconds."""
    return 1000 * time.monotonic()


class Batch(Struct):
    """This is what one router tells another at a time. An empty one says that it is still there."""

    router: str
    number: int
    events: list[Event]


@dataclass(slots=True)
class _Peer:
    ledger: Ledger
    number: int = 0
    heard_at: float = 0.0


class Ledgers:
    """This records the router's own calls, and replays those of its peers."""

    def __init__(self, endpoints: EndpointRegistry) -> None:
        self.id, self.tracker = secrets.token_hex(8), LoadTracker()
        self.meter, self._loaded = WorkMeter(self.tracker), Loaded()
        self._endpoints, self._peers = endpoints, dict[str, _Peer]()
        self.own, self.next_call = self._new_ledger(), itertools.count(1).__next__
        self.listeners: list[Callable[[Event], None]] = []
        endpoints.on_leave.append(self._forget)

    @property
    def peers(self) -> int:
        return len(self._peers)

    def timings(self) -> Timings | None:
        """Return what has been learned, if anything. A decode pool at zero keeps the limits that it last had."""
        engines, learned = self._endpoints.targets.values(), self.tracker.speeds
        self._loaded = next((one.description.loaded for one in engines if one.role == "decode"), self._loaded)
        speeds: dict[str, Speeds] = {role: Speeds(*each) for role, each in learned.of.items()}
        limits = max(1, self._loaded.kv_tokens), max(1, self._loaded.max_requests)
        return Timings(speeds, *limits, learned.calls) if learned.calls else None

    def record(self, event: Event) -> None:
        self.own.record(event, now())
        for listener in self.listeners:
            listener(event)

    def replay(self, batch: Batch) -> None:
        if batch.router not in self._peers and len(self._peers) < MAX_PEERS:
            self._peers[batch.router] = _Peer(self._new_ledger())
        if not (peer := self._peers.get(batch.router)) or batch.number <= peer.number:
            return
        peer.heard_at = now()
        if batch.number != peer.number + 1:
            peer.ledger.close(peer.heard_at)
        peer.number = batch.number
        for event in batch.events:
            peer.ledger.record(event, peer.heard_at)

    def drop_silent_peers(self) -> None:
        for name in [name for name, peer in self._peers.items() if peer.heard_at < now() - SILENT_AFTER]:
            self._peers.pop(name).ledger.close(now())

    def _new_ledger(self) -> Ledger:
        return Ledger(self.tracker, lambda: self._endpoints.targets)

    def _forget(self, pod: str) -> None:
        self.tracker.keep(lambda engine: engine.name != pod and engine in self._endpoints.joined)
