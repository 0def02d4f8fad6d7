"""Puts the router together and listens."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from epd_router.cluster import Cluster
from epd_router.connectors.background_tasks import BackgroundTasks
from epd_router.connectors.connectors import Connectors
from epd_router.connectors.leases import Release
from epd_router.discovery.descriptions import describe_pods
from epd_router.engine_client.client import EngineClient
from epd_router.media.fetch import Fetcher
from epd_router.media.items import MediaLoader
from epd_router.monitors.health_checker import HealthChecker
from epd_router.monitors.verifier import Verifier
from epd_router.scheduling.load import Load
from epd_router.scheduling.prefixes import Prefixes
from epd_router.server.api_keys import ApiKeys
from epd_router.server.connections import ConnectionLimiter
from epd_router.server.endpoint import QUIET, Endpoint
from epd_router.server.listeners import listening
from epd_router.server.routes import Routes
from epd_router.settings import Settings
from epd_router.state.encoder_cache_index import EncoderCacheIndex
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.in_flight import Work
from epd_router.state.transfer_stats import TransferStats
from epd_router.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings, endpoints: EndpointRegistry, release: Release) -> AsyncIterator[int]:
    """Serve on the yielded port. On the way out, stop listening and let the requests in flight finish."""
    config = settings.config
    async with AsyncExitStack() as stack:
        client = EngineClient(endpoints.asleep)
        stack.callback(client.close_idle, older_than=0)
        stack.callback(
            asyncio.create_task(HealthChecker(client, endpoints, config.limits.stall_timeout).watch()).cancel
        )
        stack.callback(asyncio.create_task(describe_pods(endpoints, client)).cancel)
        if config.keyring_folder:
            stack.callback(asyncio.create_task(endpoints.follow_keys()).cancel)
        fetcher = Fetcher(config.media, settings.proxies, settings.ca_file)
        stack.push_async_callback(fetcher.close)
        errands = BackgroundTasks(config.control_timeout)
        stack.push_async_callback(errands.close)
        load, work, known = Load(), Work(), EncoderCacheIndex(endpoints, config.encoder_buffer_size)
        connectors = Connectors(config, endpoints, client, errands, release)
        metrics, evidence = Metrics(endpoints, work), TransferStats(endpoints, config.shared_storage)
        cluster = Cluster(config, endpoints, load, work, Prefixes(load), known, client, metrics, connectors, evidence)
        verifier = Verifier(cluster)
        stack.push_async_callback(verifier.close)
        keys = ApiKeys(Path(config.api_keys_file)) if config.api_keys_file else None
        endpoint = Endpoint(cluster, Routes(cluster, MediaLoader(settings.key, fetcher, config.limits)), keys, verifier)
        connections = ConnectionLimiter(config.limits.max_in_flight)
        stack.callback(asyncio.create_task(connections.watch()).cancel)
        if config.metrics_port is not None:
            for_metrics = listening(endpoint.metrics_application(), settings.host, config.metrics_port, connections)
            log.info("Serving /metrics alone at :%d", (await stack.enter_async_context(for_metrics)).port)
        api = listening(endpoint.application(), settings.host, settings.port, connections)
        listener = await stack.enter_async_context(api)
        yield listener.port
        # aiohttp's own shutdown stops reading, which would strand a request that is still being uploaded.
        listener.stop_accepting()
        with suppress(TimeoutError):
            async with asyncio.timeout(config.limits.request_timeout + QUIET):
                await endpoint.drain(listener.has_connections)
