"""This module holds a request back in vLLM's scheduler until its items have come or failed. Nothing here does I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import Request

from epd_connector.contracts.failures import Reason, logger
from epd_connector.encoder.cache_index import CacheIndex, ItemRef


@dataclass
class RequestItems:
    """This records the media items that one request needs."""

    refs: dict[str, ItemRef] = field(default_factory=dict)
    pending: list[tuple[int, ItemRef]] = field(default_factory=list)
    """Each with the token at which its item ends."""
    end: int = 0
    """The token at which the last item ends."""
    recomputed: Reason | None = None


class Admission:
    """This answers vLLM's questions about each request with media from the cache index."""

    def __init__(self, cache_index: CacheIndex) -> None:
        self.cache_index = cache_index
        self.requests: dict[str, RequestItems] = {}
        self._refused: set[str] = set()

    def add(self, request: Request, ref_for: Callable[[Any], ItemRef]) -> None:
        if not request.mm_features:
            return
        items = self.requests[request.request_id] = RequestItems()
        for feature in request.mm_features:
            ref = items.refs.setdefault(feature.identifier, ref_for(feature))
            items.pending.append((feature.mm_position.offset + feature.mm_position.length, ref))
        items.end = max(end for end, _ in items.pending)
        self.cache_index.add(ref for ref in items.refs.values() if not self.cache_index.conflicts(ref))

    def can_run(self, request: Request, computed_tokens: int) -> bool:
        """Say whether a request has its items. vLLM asks in every step, and most requests are past their last item."""
        items = self.requests.get(request.request_id)
        if items is None or computed_tokens >= items.end:
            return True
        if any(map(self.cache_index.conflicts, items.refs.values())):
            logger.warning(
                "Request %s fails: one of its media identifiers already names other media", request.request_id
            )
            self._refused.add(request.request_id)
            return False
        if not items.pending:
            return True
        items.pending = [(end, ref) for end, ref in items.pending if ref.pending]
        waits = [self.cache_index.still_waiting(ref) for end, ref in items.pending if end > computed_tokens]
        return not any(waits)

    def blocked(self) -> set[str]:
        """Return the requests that `can_run` has held back for an item that has still not come."""
        return {
            request_id
            for request_id, items in self.requests.items()
            if any(ref.pending and ref.blocked_since is not None for _, ref in items.pending)
        }

    def take_refused(self) -> set[str]:
        refused, self._refused = self._refused, set()
        return refused

    def load(self, request: Request, index: int) -> bool:
        """Load an item if we have it, and say so. vLLM does not tell us whether it will load or encode the item."""
        identifier = request.mm_features[index].identifier
        if present := self.cache_index.has(identifier):
            self.cache_index.load(identifier)
        return present

    def finish(self, request: Request) -> RequestItems:
        items = self.requests.pop(request.request_id, None) or RequestItems()
        self._refused.discard(request.request_id)
        for ref in items.refs.values():
            self.cache_index.remove(ref)
        return items
