"""This is the router's process, which `python3 -m epd_router` runs."""

import asyncio
import ctypes
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import closing, suppress

import uvloop

from epd_router.app import Router
from epd_router.connectors.bundled import Leases
from epd_router.discovery.reconciler import PodReconciler, follow_file
from epd_router.settings import Settings
from epd_router.telemetry.logs import configure_logging

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = logging.getLogger("epd_router")


def _discovery(settings: Settings, pods: PodReconciler) -> Coroutine[None, None, None]:
    if settings.pods_file:
        return follow_file(settings.pods_file, pods)
    # The Kubernetes client takes more than a second to import.
    from epd_router.discovery.api import follow_api

    return follow_api(settings.namespace, settings.config.cluster, pods)


async def _run(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with closing(Leases(settings.config.control_timeout)) as leases:
        router = Router(settings, leases.release)
        discovery = asyncio.create_task(_discovery(settings, router.pods))
        # A router that no longer follows its pods would look healthy while it goes stale, so it exits instead.
        discovery.add_done_callback(lambda _: stop.set())
        async with router.serving() as port:
            log.info("Listening on port %d", port)
            await stop.wait()
            log.info("Finishing the requests in flight")
    discovery.cancel()
    with suppress(asyncio.CancelledError):
        await discovery


def _allow_many_connections() -> None:
    """Raise the limit on open files. Each request holds two sockets or more, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _keep_freed_memory() -> None:
    """Keep glibc from giving each body's pages back to the kernel, and faulting them in again for the next."""
    with suppress(AttributeError):
        for option, size in (_M_MMAP_THRESHOLD, 4 << 20), (_M_TRIM_THRESHOLD, 32 << 20):
            ctypes.CDLL(None).mallopt(option, size)


def main() -> None:
    try:
        settings = Settings.from_environment(os.environ)
    except ValueError as error:
        sys.exit(f"epd_router: {error}")
    configure_logging()
    _allow_many_connections()
    _keep_freed_memory()
    gc.freeze()  # or each full collection walks through every module
    try:
        uvloop.run(_run(settings))
    except OSError as error:
        sys.exit(f"epd_router: {error}")


if __name__ == "__main__":
    main()
