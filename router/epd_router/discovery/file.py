"""This follows the pods in a file that holds a PodList, for a router that runs without Kubernetes."""

import asyncio
import logging
from pathlib import Path

from epd_router.discovery.reconciler import PodReconciler

POLL_INTERVAL = 0.1

log = logging.getLogger(__name__)


async def follow_file(path: Path, reconciler: PodReconciler) -> None:
    """Report the file's pods whenever it changes. While it cannot be read, the last known pods stay in use."""
    loaded, complaint = None, None
    while True:
        try:
            content = await asyncio.to_thread(path.read_bytes)
            if content != loaded:
                reconciler.replace(content)
            loaded, complaint = content, None
        except (OSError, ValueError) as error:
            if str(error) != complaint:
                complaint = str(error)
                log.warning("Cannot read the pods in %s, keeping the last known ones: %s", path, complaint)
        await asyncio.sleep(POLL_INTERVAL)
