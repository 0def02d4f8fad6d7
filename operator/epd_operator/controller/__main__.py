"""`python3 -m epd_operator.controller`: runs in a pod, or anywhere with a kubeconfig."""

import argparse
import asyncio
import contextlib
import logging
import sys

from epd_operator.controller import events
from epd_operator.controller.api import Api, NoCredentials
from epd_operator.controller.queue import WorkQueue
from epd_operator.controller.reconcile import Reconciler


async def serve(runtime_image: str, health_address: str | None) -> None:
    async with contextlib.aclosing(await Api.connect()) as api:
        queue = WorkQueue(Reconciler(api, runtime_image).reconcile)
        async with contextlib.aclosing(queue):
            await events.watch(api, queue.add, health_address)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m epd_operator.controller", description="The EPDCluster operator.")
    parser.add_argument("--runtime-image", required=True, help="the image for resources that set no runtimeImage")
    parser.add_argument("--health-address", metavar="IP", help=f"answer probes on its port {events.HEALTH_PORT}")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in "aiohttp.access", "kopf.objects":  # a line for every probe, and for every event
        logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        asyncio.run(serve(options.runtime_image, options.health_address))
    except NoCredentials as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
