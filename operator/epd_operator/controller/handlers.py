"""Keeps the mirror true: one list for each kind, then watches that resume where the last one ended."""

import asyncio
import logging
import random
from contextlib import aclosing
from http import HTTPStatus
from typing import NoReturn

import msgspec

from epd_connector.contracts.labels import CLUSTER_LABEL
from epd_operator.api.cluster import KIND
from epd_operator.controller.cache import Cache
from epd_operator.kube.api import FAILURES, Api, ApiError, describe
from epd_operator.render.workload_kinds import GROUPS

# Not Secrets: watching any needs the right to list them all. Each pass reads the two that matter.
WATCHED = (
    *(KIND, "Deployment", "Service", "ConfigMap", "ServiceAccount", "Role", "RoleBinding"),
    *("Job", "NetworkPolicy", "PodDisruptionBudget", "Pod", GROUPS),
)

_WATCH_SECONDS = 20
"""The server ends each watch after this. One that lasts much longer has died without closing."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0

log = logging.getLogger(__name__)


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str


class _Versioned(msgspec.Struct):
    metadata: _Version


class _List(_Versioned):
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class Watch:
    def __init__(self, api: Api, cache: Cache, kind: str, scope: str | None) -> None:
        self._api, self._cache, self._kind, self.scope = api, cache, kind, scope
        self._query = {} if kind == KIND else {"labelSelector": CLUSTER_LABEL}
        self._version = ""
        self.listed = asyncio.Event()

    async def run(self) -> NoReturn:
        pause = _FIRST_PAUSE
        while True:
            try:
                await (self._watch() if self._version else self._list())
                pause = _FIRST_PAUSE
            except FAILURES as failure:
                self._version = ""
                status = failure.status if isinstance(failure, ApiError) else None
                if status == HTTPStatus.NOT_FOUND and self._kind == GROUPS:
                    self._cache.unknown_kinds.add(self._kind)
                    self._cache.listed(self._kind, self.scope, (), "0")
                    self.listed.set()
                    pause = _LONGEST_PAUSE
                elif status != HTTPStatus.GONE:
                    log.warning("cannot watch each %s: %s", self._kind, describe(failure))
                    pause = min(_LONGEST_PAUSE, 2 * pause)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _list(self) -> None:
        found = msgspec.json.decode(await self._api.list(self._kind, self.scope, **self._query), type=_List)
        self._version = found.metadata.resource_version
        self._cache.listed(self._kind, self.scope, map(bytes, found.items or ()), self._version)
        self._cache.unknown_kinds.discard(self._kind)
        self.listed.set()

    async def _watch(self) -> None:
        query = {"resourceVersion": self._version, "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        async with aclosing(
            self._api.watch(self._kind, self.scope, 1.5 * _WATCH_SECONDS, **self._query, **query)
        ) as lines:
            async for line in lines:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=_Status)
                    raise ApiError(status.code, status.message)
                if event.type != "BOOKMARK":
                    self._cache.changed(self._kind, self.scope, bytes(event.object), is_gone=event.type == "DELETED")
                self._version = msgspec.json.decode(event.object, type=_Versioned).metadata.resource_version
