"""What all requests share."""

from dataclasses import dataclass

from epd_router.discovery.roster import Roster
from epd_router.engines.client import EngineClient
from epd_router.handoffs.connectors import Connectors
from epd_router.pipeline.known_items import KnownItems
from epd_router.placement.load import Load
from epd_router.placement.prefixes import Prefixes
from epd_router.scaling.work import Work
from epd_router.settings import Config
from epd_router.telemetry.metrics import Metrics
from epd_router.verification.evidence import Evidence


@dataclass(frozen=True)
class Cluster:
    config: Config
    roster: Roster
    load: Load
    work: Work
    prefixes: Prefixes
    known: KnownItems
    client: EngineClient
    metrics: Metrics
    connectors: Connectors
    evidence: Evidence
