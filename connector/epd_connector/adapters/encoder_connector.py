"""The class that `--ec-transfer-config` names. It only hands vLLM's calls to the part that this process has."""

from contextlib import ExitStack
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

from epd_connector.adapters import engine
from epd_connector.adapters.encoder_schedulers import ConsumerScheduler, ProducerScheduler
from epd_connector.adapters.metrics import EncoderCacheExporter, EncoderCacheFigures
from epd_connector.encoder.orders import ConsumerOrders, ProducerOrders
from epd_connector.encoder.receiver import EmbeddingReceiver
from epd_connector.encoder.sender import EmbeddingSender
from epd_connector.handoff import Peer
from epd_connector.leftovers import noting_segments
from epd_connector.ports import encoder_rank_ports
from epd_connector.settings import EncoderCacheSettings
from epd_connector.stats import Figures, Outcome, Stats


@dataclass
class _Orders(ECConnectorMetadata):
    orders: ProducerOrders | ConsumerOrders


@dataclass
class _News(ECConnectorWorkerMetadata):
    outcomes: list[Outcome] = field(default_factory=list)
    leases: int = 0

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.outcomes + other.outcomes, self.leases + other.leases)


class EPDEncoderConnector(ECConnectorBase):
    """Moves embeddings from `ec_producer` engines to `ec_consumer` engines. See `EncoderCacheSettings`."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        if self.is_producer and self.is_consumer:
            raise ValueError("EPDEncoderConnector needs ec_role to be ec_producer or ec_consumer, not ec_both")
        extra = vllm_config.ec_transfer_config.ec_connector_extra_config
        self._settings = engine.read_settings(EncoderCacheSettings, extra, "ec_connector_extra_config")
        self._stats = Stats()
        self._producer: ProducerScheduler | None = None
        self._consumer: ConsumerScheduler | None = None
        self._sender: EmbeddingSender | None = None
        self._receiver: EmbeddingReceiver | None = None
        self._leases_told = 0
        self._open = ExitStack()
        if role == ECConnectorRole.SCHEDULER:
            self._open.enter_context(noting_segments())
        if role == ECConnectorRole.SCHEDULER and self.is_producer:
            self._producer = ProducerScheduler(vllm_config, self._address())
        elif role == ECConnectorRole.SCHEDULER:
            self._consumer = ConsumerScheduler(vllm_config, self._settings, self._stats)
            self._open.callback(self._consumer.close)

    def _address(self) -> Peer:
        dp_rank = self._vllm_config.parallel_config.data_parallel_index
        return engine.own_address(encoder_rank_ports(self._settings.port, dp_rank=dp_rank))

    def shutdown(self) -> None:
        self._open.close()

    def reset(self) -> None:
        if self._consumer:
            self._consumer.ledger.clear()
        if self._sender:
            self._sender.store.clear()

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        if self._consumer:
            self._consumer.add(request)

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        return self._consumer is None or self._consumer.can_run(request, num_computed_tokens)

    def has_cache_item(self, identifier: str) -> bool:
        return self._consumer is not None and self._consumer.ledger.has(identifier)

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        if self._consumer:
            self._consumer.allocated(request, index)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ECConnectorMetadata:
        if self._producer:
            return _Orders(self._producer.take_orders(scheduler_output))
        assert self._consumer
        return _Orders(self._consumer.ledger.take_orders())

    def update_connector_output(self, connector_output: ECConnectorOutput) -> None:
        news = connector_output.ec_connector_worker_meta
        if news and self._producer:
            self._producer.leases_held = news.leases
        if news and self._consumer:
            for outcome in news.outcomes:
                self._consumer.ledger.record(outcome)

    def take_unavailable_requests(self) -> set[str]:
        return self._consumer.take_refused() if self._consumer else set()

    def request_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        part = self._producer or self._consumer
        assert part
        return False, part.finish(request)  # never True: only a KV connector can make vLLM free the request later

    def has_pending_push_work(self) -> bool:
        return bool((self._producer and self._producer.busy) or (self._consumer and self._consumer.ledger.busy))

    # In a worker

    def start_worker_services(self) -> None:
        if self._sender or self._receiver or not engine.is_first_stage():
            return
        self._open.enter_context(noting_segments())
        credentials = engine.credentials(
            self._vllm_config, self._settings, {"cache": "encoder"}, producer=self.is_producer
        )
        device = engine.worker_device(self._vllm_config)
        if self.is_consumer:
            self._receiver = EmbeddingReceiver(credentials, self._settings, device, self._stats)
            self._open.callback(self._receiver.close)
        elif engine.tp_rank() == 0:
            self._sender = EmbeddingSender(self._address(), credentials, self._settings, device, self._stats)
            self._open.callback(self._sender.close)

    def start_save_caches(self, **kwargs: Any) -> None:
        if self._sender:
            self._sender.begin_step(self._get_connector_metadata().orders, kwargs["encoder_cache"])

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any) -> None:
        if self._sender:
            self._sender.save(mm_hash, encoder_cache[mm_hash])

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        if self._receiver:
            self._receiver.step(self._get_connector_metadata().orders, encoder_cache)

    def build_connector_worker_meta(self) -> ECConnectorWorkerMetadata | None:
        if self._receiver and (outcomes := self._receiver.take_outcomes()):
            return _News(outcomes)
        if self._sender and (leases := self._sender.store.leases) != self._leases_told:
            self._leases_told = leases
            return _News(leases=leases)
        return None

    # Metrics

    def get_ec_connector_stats(self) -> EncoderCacheFigures | None:
        if self._producer:
            self._stats.gauge("leases", self._producer.leases_held)
        if self._consumer:
            self._stats.gauge("buffer_bytes", self._consumer.ledger.used)
        if self._sender:
            self._stats.gauge("buffer_bytes", self._sender.store.used)
        figures = self._stats.take()
        return EncoderCacheFigures(figures) if figures else None

    @classmethod
    def build_ec_connector_stats(cls, data: Figures | None = None) -> EncoderCacheFigures:
        return EncoderCacheFigures(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> EncoderCacheExporter:
        return EncoderCacheExporter(*args)
