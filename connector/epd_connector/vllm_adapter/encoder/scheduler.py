"""This module is the encoder connector's part in vLLM's scheduler. Nothing here does I/O."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.distributed.ec_transfer.ec_connector.encoder_output_width import get_encoder_output_width
from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver, collect_ec_item_metadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from epd_connector.contracts import handoff
from epd_connector.contracts.failures import Reason, logger
from epd_connector.contracts.handoff import Offer, Peer
from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder.cache_index import CacheIndex, ItemRef, Lookup
from epd_connector.encoder.metadata import ProducerMetadata
from epd_connector.transport.leases import LeaseKeeper
from epd_connector.vllm_adapter.engine import ran_to_its_end, report_on


@dataclass
class RequestItems:
    """This records the media items that one request needs."""

    refs: dict[str, ItemRef] = field(default_factory=dict)
    pending: list[tuple[int, ItemRef]] = field(default_factory=list)
    """Each with the token at which its item ends."""
    end: int = 0
    """The token at which the last item ends."""
    recomputed: Reason | None = None


class _Scheduler:
    """This is what both roles do: it answers vLLM's questions about each request with media from the cache index."""

    def __init__(self, cache_index: CacheIndex) -> None:
        self.cache_index = cache_index
        self._requests: dict[str, RequestItems] = {}
        self._refused: set[str] = set()

    def _track(self, request: Request, ref_for: Callable[[Any], ItemRef]) -> None:
        if not request.mm_features:
            return
        items = self._requests[request.request_id] = RequestItems()
        for feature in request.mm_features:
            ref = items.refs.setdefault(feature.identifier, ref_for(feature))
            items.pending.append((feature.mm_position.offset + feature.mm_position.length, ref))
        items.end = max(end for end, _ in items.pending)
        self.cache_index.add(ref for ref in items.refs.values() if not self.cache_index.conflicts(ref))

    def can_run(self, request: Request, computed_tokens: int) -> bool:
        """Say whether a request has its items. vLLM asks in every step, and most requests are past their last item."""
        items = self._requests.get(request.request_id)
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
            for request_id, items in self._requests.items()
            if any(ref.pending and ref.blocked_since is not None for _, ref in items.pending)
        }

    def take_refused(self) -> set[str]:
        refused, self._refused = self._refused, set()
        return refused

    def allocated(self, request: Request, index: int) -> None:
        """Load an item if we have it, on an encoder too: vLLM believes from now on that the runner's cache has it.

        vLLM does not tell us whether it will load or encode the item.
        """
        if self.cache_index.has(identifier := request.mm_features[index].identifier):
            self.cache_index.load(identifier)

    def _forget(self, request: Request) -> RequestItems:
        items = self._requests.pop(request.request_id, None) or RequestItems()
        self._refused.discard(request.request_id)
        for ref in items.refs.values():
            self.cache_index.remove(ref)
        return items


class ProducerScheduler(_Scheduler):
    """On an encoder, this leases each item of a request and puts the offers into its response."""

    def __init__(self, config: VllmConfig, settings: EncoderCacheSettings, peer: Peer, stats: Stats) -> None:
        self._config, self._settings, self._peer = config, settings, peer
        self._resolver = PlaceholderMetadataResolver(config.model_config)
        self._leases: dict[str, dict[str, str]] = {}
        self._withdrawn: list[str] = []
        reading = settings.model_copy(update={"buffer_size": settings.cross_encoder_cache.read_buffer_size})
        super().__init__(CacheIndex(reading, 1, lambda _: None, stats))  # the first rank alone keeps outputs
        self.leases_held = 0
        self.writing = False
        """Both as the worker last said."""

    @property
    def busy(self) -> bool:
        """Say whether the engine must step on, which ends leases, reports metrics and delays a shutdown."""
        return bool(self.leases_held or self._withdrawn or self.writing)

    def add(self, request: Request) -> None:
        if not self._settings.reuses:
            return
        peers = handoff.read_peers(request.ec_transfer_params)

        def ref_for(feature: Any) -> ItemRef:
            lookup = Lookup(_size(self._config, feature), peers)
            return ItemRef(feature.identifier, feature.mm_position.get_num_embeds(), lookup)

        self._track(request, ref_for)

    def build_metadata(self, step: SchedulerOutput) -> ProducerMetadata:
        """Items are promised in their request's first step, so the worker knows them before any consumer does."""
        metadata = ProducerMetadata(withdraw=self._withdrawn, reuse=self.cache_index.build_metadata())
        self._withdrawn = []
        for request in step.scheduled_new_reqs:
            if request.req_id not in self._leases:
                leases = {feature.identifier: secrets.token_hex(12) for feature in request.mm_features}
                self._leases[request.req_id] = leases
                metadata.promise |= {lease: identifier for identifier, lease in leases.items()}
        return metadata

    def finish(self, request: Request) -> dict[str, Any] | None:
        self._forget(request)
        leases = self._leases.pop(request.request_id, {})
        if not leases or not ran_to_its_end(request):
            self._withdrawn += leases.values()
            return None
        entries: dict[str, Any] = collect_ec_item_metadata(request.mm_features, self._resolver)
        for feature in request.mm_features:
            offer = Offer(leases[feature.identifier], self._peer, _size(self._config, feature))
            entries[feature.identifier][handoff.HANDLE_KEY] = msgspec.to_builtins(offer)
        return entries


class ConsumerScheduler(_Scheduler):
    """On a prefill or decode engine, this has each offered item fetched and counts those that are encoded again."""

    def __init__(self, config: VllmConfig, settings: EncoderCacheSettings, stats: Stats) -> None:
        parallel = config.parallel_config
        self._config, self._stats = config, stats
        self._has_shared_storage = settings.shared_storage is not None
        self.keeper = LeaseKeeper(ClusterKey.from_environment(), settings.control_timeout)
        ranks = parallel.world_size // parallel.pipeline_parallel_size
        super().__init__(CacheIndex(settings, ranks, self.keeper.release, stats))

    def add(self, request: Request) -> None:
        """Fetching starts now, also on a decode engine: after a preemption it may have no media to encode."""
        params = request.ec_transfer_params if isinstance(request.ec_transfer_params, dict) else {}
        is_last, has_pages = (
            not handoff.is_for_decode(request.kv_transfer_params),
            handoff.is_prefilled(request.kv_transfer_params),
        )

        def ref_for(feature: Any) -> ItemRef:
            entry = params.get(feature.identifier)
            ref = ItemRef(
                feature.identifier, feature.mm_position.get_num_embeds(), handoff.read_offer(entry), is_last, has_pages
            )
            if entry is not None and ref.offer is None:
                ref.failure = Reason.BAD_PARAMETERS
            elif entry is None and self._has_shared_storage:
                ref.offer = Lookup(_size(self._config, feature))
            return ref

        self._track(request, ref_for)

    def allocated(self, request: Request, index: int) -> None:
        super().allocated(request, index)
        if self.cache_index.has(identifier := request.mm_features[index].identifier):
            return
        if isinstance(params := request.ec_transfer_params, dict) and params.get(handoff.IN_PLACE_KEY):
            return
        items = self._requests.get(request.request_id, RequestItems())
        ref = items.refs.get(identifier)
        items.recomputed = (ref and ref.failure) or Reason.NOT_OFFERED
        self._stats.count("recomputations", items.recomputed)

    def finish(self, request: Request) -> dict[str, Any] | None:
        items = self._forget(request)
        if not handoff.wants_report(request.ec_transfer_params):
            return None
        received = [ref.received for ref in items.refs.values() if ref.received]
        complete = not items.recomputed and all(map(self.cache_index.has, items.refs))
        return report_on(received, items.recomputed, complete)


def _size(config: VllmConfig, feature: Any) -> int:
    """Estimate an item's bytes, which the cache index corrects. Only an encoder has measured its outputs."""
    try:
        width = get_encoder_output_width(config, feature.modality)
    except ValueError:
        width = config.model_config.get_inputs_embeds_size()
    return max(1, int(feature.mm_position.get_num_embeds() * width * config.model_config.dtype.itemsize))
