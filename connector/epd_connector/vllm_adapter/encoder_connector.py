"""The class that `--ec-transfer-config` names. It only hands vLLM's calls to the part that this process has."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from vllm.config import VllmConfig
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
    ECConnectorWorkerMetadata,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ECConnectorOutput
from vllm.v1.request import Request

from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.metrics import Figures, Outcome, Stats
from epd_connector.contracts.ranks import encoder_rank_ports
from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder.archive import NO_ARCHIVES, open_archives
from epd_connector.encoder.orders import ConsumerOrders, ProducerOrders
from epd_connector.encoder.peers import Peers
from epd_connector.encoder.receiver import EmbeddingReceiver
from epd_connector.encoder.sender import EmbeddingSender
from epd_connector.encoder.sources import for_a_consumer, for_an_encoder
from epd_connector.vllm_adapter import engine
from epd_connector.vllm_adapter.encoder_schedulers import ConsumerScheduler, ProducerScheduler
from epd_connector.vllm_adapter.leftovers import noting_segments
from epd_connector.vllm_adapter.metrics import EncoderCacheExporter, EncoderCacheFigures
from epd_connector.vllm_adapter.pace import Pace


@dataclass
class _Orders(ECConnectorMetadata):
    orders: ProducerOrders | ConsumerOrders


@dataclass
class _News(ECConnectorWorkerMetadata):
    outcomes: list[Outcome] = field(default_factory=list)
    leases: int = 0
    writing: bool = False

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.outcomes + other.outcomes, self.leases + other.leases, self.writing or other.writing)


class EPDEncoderConnector(ECConnectorBase):
    """Moves embeddings from `ec_producer` engines to `ec_consumer` engines. See `EncoderCacheSettings`."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        if self.is_producer and self.is_consumer:
            raise ValueError("EPDEncoderConnector needs ec_role to be ec_producer or ec_consumer, not ec_both")
        extra = vllm_config.ec_transfer_config.ec_connector_extra_config
        self._settings = engine.read_settings(EncoderCacheSettings, extra, "ec_connector_extra_config")
        self._check_settings()
        self._stats = Stats()
        self._producer: ProducerScheduler | None = None
        self._consumer: ConsumerScheduler | None = None
        self._sender: EmbeddingSender | None = None
        self._receiver: EmbeddingReceiver | None = None
        self._archives = NO_ARCHIVES
        self._writing = False
        self._told = 0, False
        self._open = ExitStack()
        if role != ECConnectorRole.SCHEDULER:
            return
        self._open.enter_context(noting_segments())
        if self.is_producer:
            self._producer = ProducerScheduler(vllm_config, self._settings, self._address(), self._stats)
        else:
            self._consumer = ConsumerScheduler(vllm_config, self._settings, self._stats)
            self._open.callback(self._consumer.close)
        part = self._producer or self._consumer
        assert part
        self._part, self._admission, self._pace = part, part.admission, Pace(vllm_config)

    def _check_settings(self) -> None:
        settings, shared = self._settings, self._settings.shared_storage
        if self.is_consumer and settings.reuses:
            raise ValueError("Bad ec_connector_extra_config: offload and cross_encoder_cache are for an ec_producer")
        if settings.offload and not settings.offload.tiers():
            raise ValueError("Bad ec_connector_extra_config: offload: needs ssd, hdd or both")
        if self.is_producer and shared and shared.size is None:
            raise ValueError("Bad ec_connector_extra_config: shared_storage.size: an ec_producer needs it")
        if self.is_producer and (settings.reuses or shared):
            engine.require_lasting_names(self._vllm_config)

    def _address(self) -> Peer:
        dp_rank = self._vllm_config.parallel_config.data_parallel_index
        return engine.own_address(encoder_rank_ports(self._settings.port, dp_rank=dp_rank))

    def shutdown(self) -> None:
        self._open.close()

    def reset(self) -> None:
        if part := self._producer or self._consumer:
            part.admission.ledger.clear()
        if self._sender:
            self._sender.store.clear()

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        self._part.add(request)

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        return self._admission.can_run(request, num_computed_tokens)

    def has_cache_item(self, identifier: str) -> bool:
        return self._admission.ledger.has(identifier)

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        self._part.allocated(request, index)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ECConnectorMetadata:
        if self._consumer:
            return _Orders(self._admission.ledger.take_orders(self._pace.patience()))
        assert self._producer
        if self._producer.busy:
            self._pace.rest(scheduler_output)
        return _Orders(self._producer.take_orders(scheduler_output))

    def update_connector_output(self, connector_output: ECConnectorOutput) -> None:
        if not (news := connector_output.ec_connector_worker_meta):
            return
        if self._producer:
            self._producer.leases_held, self._producer.writing = news.leases, news.writing
        for outcome in news.outcomes:
            self._admission.ledger.record(outcome)

    def take_unavailable_requests(self) -> set[str]:
        return self._admission.take_refused()

    def request_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        return False, self._part.finish(request)  # never True: only a KV connector can make vLLM free it later

    def has_pending_push_work(self) -> bool:
        return self._admission.ledger.busy or bool(self._producer and self._producer.busy)

    # In a worker

    def start_worker_services(self) -> None:
        if self._sender or self._receiver or not engine.is_first_stage():
            return
        self._open.enter_context(noting_segments())
        if self.is_producer and engine.tp_rank() != 0:
            return
        config, settings, stats = self._vllm_config, self._settings, self._stats
        credentials = engine.credentials(config, settings, {"cache": "encoder"}, producer=self.is_producer)
        device = engine.worker_device(config)
        self._archives = open_archives(settings, credentials.key, credentials.identity, stats, self._open)
        if self.is_consumer:
            sources = for_a_consumer(settings, self._archives)
        else:
            self._sender = EmbeddingSender(self._address(), credentials, settings, device, stats, self._archives)
            self._open.callback(self._sender.close)
            if not settings.reuses:
                return
            credentials = engine.as_a_consumer(credentials)
            peers = self._open.enter_context(closing(Peers(credentials, settings, stats)))
            sources = for_an_encoder(settings, self._sender.store, self._archives, peers)
        self._receiver = EmbeddingReceiver(credentials, settings, device, stats, sources)
        self._open.callback(self._receiver.close)

    def start_save_caches(self, **kwargs: Any) -> None:
        orders, outputs = self._get_connector_metadata().orders, kwargs["encoder_cache"]
        if self._receiver:
            self._receiver.step(orders.reuse, outputs)
        if self._sender:
            self._sender.begin_step(orders, outputs)

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any) -> None:
        if self._sender:
            self._sender.save(mm_hash, encoder_cache[mm_hash])

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        if self._receiver:
            self._receiver.step(self._get_connector_metadata().orders, encoder_cache)

    def build_connector_worker_meta(self) -> ECConnectorWorkerMetadata | None:
        outcomes = self._receiver.take_outcomes() if self._receiver else []
        state = (self._sender.store.leases, self._writing) if self._sender else self._told
        if not outcomes and state == self._told:
            return None
        self._told = state
        return _News(outcomes, *state)

    # Metrics

    def get_ec_connector_stats(self) -> EncoderCacheFigures | None:
        if self._producer:
            self._stats.gauge("leases", self._producer.leases_held)
        if self._consumer:
            self._stats.gauge("buffer_bytes", self._admission.ledger.used)
        if self._sender:
            self._stats.gauge("buffer_bytes", self._sender.store.used)
            self._writing = self._archives.busy  # read first, so that the last write's figures go with this step
        figures = self._stats.take()
        return EncoderCacheFigures(figures) if figures else None

    @classmethod
    def build_ec_connector_stats(cls, data: Figures | None = None) -> EncoderCacheFigures:
        return EncoderCacheFigures(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> EncoderCacheExporter:
        return EncoderCacheExporter(*args)
