"""Pods from the Kubernetes API: one list, then watches that resume where the last one ended."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import aiohttp
import msgspec
from kubernetes.aio import client, config

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_router.discovery.pods import Metadata, Pod
from epd_router.state.endpoints import EndpointRegistry

WATCH_SECONDS = 30
CALL_SECONDS = 10
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 5.0

log = logging.getLogger(__name__)


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Bookmark(msgspec.Struct):
    metadata: Metadata


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


async def follow_api(namespace: str, cluster: str, endpoints: EndpointRegistry) -> None:
    """Follow the pods as this pod's ServiceAccount."""
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    # An egress proxy in the router's environment is no way to the API server.
    configuration.proxy = None
    configuration.client_session_kwargs = {"trust_env": False}
    # Python 3.13 refuses older clusters' CAs, which kubectl accepts. The chain and the host are still checked.
    configuration.disable_strict_ssl_verification = True
    async with client.ApiClient(configuration) as api:
        await PodWatch(client.CoreV1Api(api), namespace, cluster, endpoints).run()


class PodWatch:
    def __init__(
        self,
        api: client.CoreV1Api,
        namespace: str,
        cluster: str,
        endpoints: EndpointRegistry,
        silence: float | None = None,
    ) -> None:
        """`silence` bounds a watch on this side too, because its connection can die without closing."""
        self._api = api
        self._namespace = namespace
        self._selector = f"{CLUSTER_LABEL}={cluster}"
        self._roster = endpoints
        self._silence = silence or WATCH_SECONDS + CALL_SECONDS
        self._version = ""

    async def run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            try:
                await (self._watch() if self._version else self._list())
                pause = FIRST_PAUSE
            except (_Refused, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
                # Whatever went wrong, a fresh list is right. It is also the only answer to 410, a version too old.
                self._version = ""
                if not (isinstance(error, _Refused) and error.status == HTTPStatus.GONE):
                    log.warning("Cannot follow the pods, keeping the last known ones: %r", error)
                    pause = min(LONGEST_PAUSE, pause * 2)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _list(self) -> None:
        async with self._call(CALL_SECONDS) as response:
            self._version = self._roster.replace(await response.read())

    async def _watch(self) -> None:
        async with self._call(
            self._silence,
            watch=True,
            resource_version=self._version,
            allow_watch_bookmarks=True,
            timeout_seconds=WATCH_SECONDS,
        ) as response:
            async for line in response.content:
                self._apply(msgspec.json.decode(line, type=_Event))

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            raise _Refused(status.code, status.message)
        if event.type == "BOOKMARK":  # a pod with nothing but a version, and null for its containers
            self._version = msgspec.json.decode(event.object, type=_Bookmark).metadata.resource_version
            return
        pod = msgspec.json.decode(event.object, type=Pod)
        if event.type == "DELETED":
            self._roster.remove(pod)
        else:
            self._roster.update(pod)
        self._version = pod.metadata.resource_version

    @asynccontextmanager
    async def _call(self, timeout: float, **options: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async with asyncio.timeout(timeout):
            response = await self._api.list_namespaced_pod_without_preload_content(
                self._namespace, label_selector=self._selector, **options
            )
            async with response:
                if response.status != HTTPStatus.OK:
                    raise _Refused(response.status, await response.text())
                yield response
