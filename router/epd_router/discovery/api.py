"""This follows the cluster's pods in the Kubernetes API: one list, then watches that resume where the last one ended.

Any failure leads to a new list, after a pause that grows, and the last known pods stay in use meanwhile.
"""

import asyncio
import logging
import random
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec
from kubernetes.aio import client, config
from kubernetes.aio.watch import Watch

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_router.discovery.pods import Pod
from epd_router.discovery.reconciler import PodReconciler

WATCH_SECONDS = 30
CALL_SECONDS = 10
SILENCE_SECONDS = WATCH_SECONDS + CALL_SECONDS
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0

log = logging.getLogger(__name__)


async def follow_api(namespace: str, cluster: str, reconciler: PodReconciler) -> None:
    """Follow the pods as this pod's ServiceAccount, whose token the client reads again every minute."""
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    # An egress proxy in the router's environment is no way to the API server.
    configuration.proxy = None
    configuration.client_session_kwargs = {"trust_env": False}
    # Python 3.13 refuses older clusters' CAs, which kubectl accepts. The chain and the host are still checked.
    configuration.disable_strict_ssl_verification = True
    async with client.ApiClient(configuration) as api:
        await PodWatch(api, namespace, cluster, reconciler).run()


class PodWatch:
    """This lists and watches one cluster's pods, and reports each change."""

    def __init__(self, api: client.ApiClient, namespace: str, cluster: str, reconciler: PodReconciler) -> None:
        self._api, self._namespace, self._cluster = api, namespace, cluster
        self._reconciler = reconciler
        # One serves for all calls, as making it loads the system's certificates. Its events stay plain dictionaries.
        self._watch = Watch(return_type="object")
        self._version = ""

    async def run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            try:
                await (self._follow() if self._version else self._list())
                pause = FIRST_PAUSE
            except Exception as error:  # noqa: BLE001 (Watch raises a bare Exception for a malformed event)
                self._version = ""
                if not (isinstance(error, client.ApiException) and error.status == HTTPStatus.GONE):
                    why = f"{type(error).__name__} {error}".strip()
                    log.warning("Cannot follow the pods, keeping the last known ones: %s", why)
                    pause = min(LONGEST_PAUSE, pause * 2)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _list(self) -> None:
        async with asyncio.timeout(CALL_SECONDS), await self._get() as response:
            self._version = self._reconciler.replace(await response.read())

    async def _follow(self) -> None:
        """Apply one watch's events. It is bounded on this side too, because its connection can die without closing."""
        events = self._watch.stream(self._get, resource_version=self._version, timeout_seconds=WATCH_SECONDS)
        async with asyncio.timeout(SILENCE_SECONDS), events:
            async for event in events:
                if event["type"] == "DELETED":
                    self._reconciler.remove(msgspec.convert(event["object"], Pod))
                elif event["type"] != "BOOKMARK":
                    self._reconciler.update(msgspec.convert(event["object"], Pod))
        self._version = events.resource_version

    async def _get(
        self, watch: bool = False, resource_version: str = "", timeout_seconds: int = 0, **_: Any
    ) -> aiohttp.ClientResponse:
        """Ask for the pods as `CoreV1Api.list_namespaced_pod` does. That class's models take 100 MiB to import."""
        query: dict[str, object] = {"labelSelector": f"{CLUSTER_LABEL}={self._cluster}"}
        if watch:
            query |= {"watch": True, "allowWatchBookmarks": True}
            query |= {"resourceVersion": resource_version, "timeoutSeconds": timeout_seconds}
        path = f"/api/v1/namespaces/{self._namespace}/pods"
        request = await self._api.param_serialize("GET", path, query_params=query, auth_settings=["BearerToken"])
        response: aiohttp.ClientResponse = (await self._api.call_api(*request)).response
        if response.status != HTTPStatus.OK:
            raise client.ApiException(status=response.status, reason=await response.text())
        return response
