"""What a request needs of one item, and where it may be had."""

from dataclasses import dataclass
from typing import NamedTuple

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.handoff import Offer, Peer
from epd_connector.contracts.metrics import Outcome


class Search(NamedTuple):
    """For an item that nobody offered, and that a disk or another encoder may have."""

    size: int
    peers: tuple[Peer, ...] = ()


@dataclass(eq=False)
class Claim:
    """One request's need of one item. It pins the item until the request ends."""

    identifier: str
    rows: int
    offer: Offer | Search | None
    ends_lease: bool = True
    """False on prefill: decode has still to fetch the item under the same lease."""
    prefetch: bool = False
    """True on decode, which gets the item's pages and needs the item itself only if it loses them."""
    pending: bool = False
    failure: Reason | None = None
    received: Outcome | None = None
    blocked_since: float | None = None
