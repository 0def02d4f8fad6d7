"""Holds a request back in vLLM's scheduler until its items have come, or have proved not to. Nothing here does I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import Request

from epd_connector.contracts.failures import Reason, logger
from epd_connector.encoder.claims import Claim
from epd_connector.encoder.ledger import Ledger


@dataclass
class Needs:
    claims: dict[str, Claim] = field(default_factory=dict)
    pending: list[tuple[int, Claim]] = field(default_factory=list)
    """Each with the token at which its item ends."""
    end: int = 0
    """The token at which the last item ends."""
    recomputed: Reason | None = None


class Admission:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.requests: dict[str, Needs] = {}
        self._refused: set[str] = set()

    def add(self, request: Request, claim_for: Callable[[Any], Claim]) -> None:
        if not request.mm_features:
            return
        needs = self.requests[request.request_id] = Needs()
        for feature in request.mm_features:
            claim = needs.claims.setdefault(feature.identifier, claim_for(feature))
            needs.pending.append((feature.mm_position.offset + feature.mm_position.length, claim))
        needs.end = max(end for end, _ in needs.pending)
        self.ledger.add(claim for claim in needs.claims.values() if not self.ledger.conflicts(claim))

    def can_run(self, request: Request, computed_tokens: int) -> bool:
        """vLLM asks in every step, for every request with media. Most are past their last item."""
        needs = self.requests.get(request.request_id)
        if needs is None or computed_tokens >= needs.end:
            return True
        if any(map(self.ledger.conflicts, needs.claims.values())):
            logger.warning(
                "Request %s fails: one of its media identifiers already names other media", request.request_id
            )
            self._refused.add(request.request_id)
            return False
        if not needs.pending:
            return True
        needs.pending = [(end, claim) for end, claim in needs.pending if claim.pending]
        waits = [self.ledger.still_waiting(claim) for end, claim in needs.pending if end > computed_tokens]
        return not any(waits)

    def take_refused(self) -> set[str]:
        refused, self._refused = self._refused, set()
        return refused

    def load(self, request: Request, index: int) -> bool:
        """vLLM does not say whether it will load or encode the item, but it has just asked whether we have it."""
        identifier = request.mm_features[index].identifier
        if present := self.ledger.has(identifier):
            self.ledger.load(identifier)
        return present

    def finish(self, request: Request) -> Needs:
        needs = self.requests.pop(request.request_id, None) or Needs()
        self._refused.discard(request.request_id)
        for claim in needs.claims.values():
            self.ledger.remove(claim)
        return needs
