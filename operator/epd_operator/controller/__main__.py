"""`python3 -m epd_operator.controller`: runs in a pod, or anywhere with a kubeconfig."""

import argparse
import asyncio
import gc
import logging
import signal
import sys
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial

import uvloop
from aiohttp import web

from epd_operator.controller.cache import Cache
from epd_operator.controller.controller import Reconciler
from epd_operator.controller.election import Election
from epd_operator.controller.handlers import WATCHED, Watch
from epd_operator.controller.queue import Key, WorkQueue
from epd_operator.controller.reconcile import Installation
from epd_operator.kube.api import Api, NoCredentials

HEALTH_PORT = 8080


async def operate(api: Api, options: argparse.Namespace) -> None:
    """Until it is cancelled. It starts from nothing but what the API server holds."""

    async def reconcile(key: Key) -> bool:
        for watch in watches:
            if watch.scope in (None, key.namespace):
                await watch.listed.wait()
        return await reconciler.reconcile(key)

    queue = WorkQueue(reconcile)
    cache = Cache(queue.add)
    reconciler = Reconciler(api, cache, queue.add, Installation(options.runtime_image, options.own_namespace))
    watches = [Watch(api, cache, kind, scope) for kind in WATCHED for scope in set(options.watch_namespace or [None])]
    async with aclosing(reconciler), aclosing(queue), asyncio.TaskGroup() as group:
        for watch in watches:
            group.create_task(watch.run())


async def _alive(_: web.Request) -> web.Response:
    return web.Response()


async def serve(options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        api = await stack.enter_async_context(aclosing(await Api.connect()))
        if options.health_address:
            application = web.Application()
            application.router.add_get("/healthz", _alive)
            await (runner := web.AppRunner(application, access_log=None)).setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, options.health_address, HEALTH_PORT).start()
        work = partial(operate, api, options)
        task = asyncio.create_task(
            Election(api, options.own_namespace, options.lease).lead(work) if options.lease else work()
        )
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m epd_operator.controller", description="The EPDCluster operator.")
    parser.add_argument("--runtime-image", required=True, help="the image for resources that set no runtimeImage")
    parser.add_argument("--health-address", metavar="IP", help=f"answer probes on its port {HEALTH_PORT}")
    parser.add_argument("--own-namespace", metavar="NAME", help="where it runs; NetworkPolicies admit it from there")
    parser.add_argument("--lease", metavar="NAME", help="elect a leader by this Lease, in its own namespace")
    parser.add_argument("--watch-namespace", metavar="NAME", action="append", help="serve only these; may be repeated")
    options = parser.parse_args()
    if options.lease and not options.own_namespace:
        parser.error("--lease needs --own-namespace")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # Each pass decodes thousands of short-lived dictionaries, which would set off a full collection again and again.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        uvloop.run(serve(options))
    except (NoCredentials, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
