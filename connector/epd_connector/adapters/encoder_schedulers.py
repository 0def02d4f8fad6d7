"""The encoder connector's part in vLLM's scheduler, on an encoder and on a consumer. Nothing here does I/O."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.distributed.ec_transfer.ec_connector.encoder_output_width import get_encoder_output_width
from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver, collect_ec_item_metadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from epd_connector.encoder.ledger import Claim, Ledger
from epd_connector.encoder.orders import ProducerOrders, Promise
from epd_connector.failures import Reason, logger
from epd_connector.handoff import (
    HANDLE_KEY,
    REPORT_KEY,
    Offer,
    Peer,
    Report,
    is_for_decode,
    is_prefilled,
    read_offer,
    wants_report,
)
from epd_connector.keys import ClusterKey
from epd_connector.leases import LeaseKeeper
from epd_connector.settings import EncoderCacheSettings
from epd_connector.stats import Stats


class ProducerScheduler:
    def __init__(self, config: VllmConfig, peer: Peer) -> None:
        self._config, self._peer = config, peer
        self._resolver = PlaceholderMetadataResolver(config.model_config)
        self._leases: dict[str, dict[str, str]] = {}
        self._withdrawn: list[str] = []
        self.leases_held = 0
        """As the worker last said."""

    @property
    def busy(self) -> bool:
        """Stepping on is what ends leases and reports figures, and it makes a shutdown wait for consumers."""
        return bool(self.leases_held or self._withdrawn)

    def take_orders(self, step: SchedulerOutput) -> ProducerOrders:
        """Items are promised in their request's first step, so the worker knows them before any consumer does."""
        orders, self._withdrawn = ProducerOrders(withdraw=self._withdrawn), []
        for request in step.scheduled_new_reqs:
            if request.req_id not in self._leases:
                leases = {feature.identifier: secrets.token_hex(12) for feature in request.mm_features}
                self._leases[request.req_id] = leases
                orders.promise += map(Promise._make, leases.items())
        return orders

    def finish(self, request: Request) -> dict[str, Any] | None:
        leases = self._leases.pop(request.request_id, {})
        if not leases or request.status not in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED):
            self._withdrawn += leases.values()
            return None
        entries: dict[str, Any] = collect_ec_item_metadata(request.mm_features, self._resolver)
        for feature in request.mm_features:
            offer = Offer(leases[feature.identifier], self._peer, self._size(feature))
            entries[feature.identifier][HANDLE_KEY] = msgspec.to_builtins(offer)
        return entries

    def _size(self, feature: Any) -> int:
        try:
            width = get_encoder_output_width(self._config, feature.modality)
        except ValueError:  # a modality that vLLM could not make a dummy item of; the consumer corrects the figure
            width = self._config.model_config.get_inputs_embeds_size()
        return max(1, int(feature.mm_position.get_num_embeds() * width * self._config.model_config.dtype.itemsize))


@dataclass
class _Needs:
    claims: dict[str, Claim]
    pending: list[tuple[int, Claim]] = field(default_factory=list)
    """Each with the token at which its item ends."""
    end: int = 0
    """The token at which the last item ends."""
    recomputed: Reason | None = None


class ConsumerScheduler:
    def __init__(self, config: VllmConfig, settings: EncoderCacheSettings, stats: Stats) -> None:
        parallel = config.parallel_config
        self._stats = stats
        self._keeper = LeaseKeeper(ClusterKey.from_environment(), settings.control_timeout)
        self.ledger = Ledger(
            settings, parallel.world_size // parallel.pipeline_parallel_size, self._keeper.release, stats
        )
        self._requests: dict[str, _Needs] = {}
        self._refused: set[str] = set()

    def add(self, request: Request) -> None:
        """Fetching starts now, also on a decode engine: after a preemption it may have no media to encode."""
        if not request.mm_features:
            return
        params = request.ec_transfer_params if isinstance(request.ec_transfer_params, dict) else {}
        needs = self._requests[request.request_id] = _Needs({})
        is_last, has_pages = not is_for_decode(request.kv_transfer_params), is_prefilled(request.kv_transfer_params)
        for feature in request.mm_features:
            entry, position = params.get(feature.identifier), feature.mm_position
            claim = Claim(feature.identifier, position.get_num_embeds(), read_offer(entry), is_last, has_pages)
            if entry is not None and claim.offer is None:
                claim.failure = Reason.BAD_PARAMETERS
            needs.pending.append((position.offset + position.length, needs.claims.setdefault(claim.identifier, claim)))
        needs.end = max(end for end, _ in needs.pending)
        self.ledger.add(claim for claim in needs.claims.values() if not self.ledger.conflicts(claim))

    def can_run(self, request: Request, computed_tokens: int) -> bool:
        """vLLM asks in every step, for every request with media. Most are past their last item."""
        needs = self._requests.get(request.request_id)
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

    def allocated(self, request: Request, index: int) -> None:
        """vLLM does not say whether it will load or encode the item, but it has just asked whether we have it."""
        identifier = request.mm_features[index].identifier
        if self.ledger.has(identifier):
            self.ledger.load(identifier)
            return
        needs = self._requests.get(request.request_id, _Needs({}))
        claim = needs.claims.get(identifier)
        needs.recomputed = (claim and claim.failure) or Reason.NOT_OFFERED
        self._stats.count("recomputations", needs.recomputed)

    def finish(self, request: Request) -> dict[str, Any] | None:
        needs = self._requests.pop(request.request_id, _Needs({}))
        self._refused.discard(request.request_id)
        for claim in needs.claims.values():
            self.ledger.remove(claim)
        if not wants_report(request.ec_transfer_params):
            return None
        received = [claim.received for claim in needs.claims.values() if claim.received]
        seconds = max((each.seconds for each in received), default=0.0)
        return {
            REPORT_KEY: msgspec.to_builtins(Report(sum(each.bytes for each in received), seconds, needs.recomputed))
        }

    def close(self) -> None:
        self._keeper.close()
