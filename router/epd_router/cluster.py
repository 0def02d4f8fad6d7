"""What all requests share."""

from dataclasses import dataclass

from epd_connector.contracts.router_config import Config
from epd_router.connectors.connectors import Connectors
from epd_router.engine_client.client import EngineClient
from epd_router.scheduling.load import Load
from epd_router.scheduling.prefixes import Prefixes
from epd_router.state.encoder_cache_index import EncoderCacheIndex
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.in_flight import Work
from epd_router.state.transfer_stats import TransferStats
from epd_router.telemetry.metrics import Metrics


@dataclass(frozen=True)
class Cluster:
    config: Config
    endpoints: EndpointRegistry
    load: Load
    work: Work
    prefixes: Prefixes
    known: EncoderCacheIndex
    client: EngineClient
    metrics: Metrics
    connectors: Connectors
    evidence: TransferStats
