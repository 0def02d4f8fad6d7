"""What a scheduler tells its workers in one step. vLLM pickles these, but only within one engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from epd_connector.contracts.handoff import Peer


class Promise(NamedTuple):
    """An encoder will offer this item under this lease."""

    identifier: str
    lease: str


class Fetch(NamedTuple):
    identifier: str
    peer: Peer | None
    """The encoder that offered it. Without one, the item is sought."""
    rows: int
    others: tuple[Peer, ...] = ()
    """Encoders that may happen to have it."""


@dataclass
class ConsumerOrders:
    """Carried out in this order, so an item may be loaded, dropped and fetched again in one step."""

    load: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    fetch: list[Fetch] = field(default_factory=list)
    patience: float = 0.0
    """For how many seconds the step may wait for its fetches."""


@dataclass
class ProducerOrders:
    withdraw: list[str] = field(default_factory=list)
    """Leases of requests that will never answer."""
    promise: list[Promise] = field(default_factory=list)
    reuse: ConsumerOrders = field(default_factory=ConsumerOrders)
    """An encoder is the consumer of what it need not compute again."""
