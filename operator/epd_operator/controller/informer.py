"""Keeps the cache true, with kopf's events and a periodic sweep.

When a watch has expired (410 Gone), kopf lists again and reports what exists, but not what was deleted meanwhile. So
every 30 s a sweep lists the metadata of each kind, and drops from the cache what the list lacks.

The same list tells what kopf does not: the cache has synced once it holds all that a list showed, and kopf must start
afresh when a CRD has been installed, or when the cache stays behind a list.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from http import HTTPStatus
from typing import NoReturn

import msgspec

from epd_operator.controller.cache import Cache, Versions
from epd_operator.controller.handlers import WATCHED, label_selector, run_kopf
from epd_operator.kube.api import FAILURES, Api, ApiError, describe
from epd_operator.render.workload_kinds import GROUPS

_SWEEP_PERIOD = 30.0
_FIRST_PAUSE = 0.25
"""Sweeps come sooner after kopf has started, as it misses what is deleted before its first list."""
_SYNC_PAUSE, _RETRY_PAUSE = 1.0, 5.0
_LONGEST_LAG = 55
"""Seconds. It is well over the time in which kopf replaces a silent watch by itself."""

log = logging.getLogger(__name__)


class Informer:
    """Fills the cache from some namespaces, or from all if none is given."""

    def __init__(self, api: Api, cache: Cache, namespaces: Collection[str]) -> None:
        self._api, self._cache, self._namespaces = api, cache, namespaces
        self._stop_kopf = threading.Event()
        scopes: Collection[str | None] = namespaces or [None]
        self._sweepers = [_Sweeper(api, cache, kind, scope, self._restart) for kind in WATCHED for scope in scopes]

    async def wait_for_sync(self, namespace: str) -> None:
        """Wait until the cache holds every kind of that namespace, whatever the state of the others."""
        for sweeper in self._sweepers:
            if sweeper.namespace in (None, namespace):
                await sweeper.synced.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for sweeper in self._sweepers:
                group.create_task(sweeper.run())
            while True:
                try:
                    await run_kopf(self._api, self._namespaces, self._cache.observe, self._stop_kopf)
                except Exception as error:  # noqa: BLE001 (kopf's errors are private, and a removed CRD raises one)
                    log.warning("cannot watch: %s; every watch starts afresh", describe(error))
                    await asyncio.sleep(_SYNC_PAUSE)
                self._stop_kopf = threading.Event()
                for sweeper in self._sweepers:
                    sweeper.kopf_started.set()

    def _restart(self, why: str) -> None:
        log.warning("%s; every watch starts afresh", why)
        self._stop_kopf.set()


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    namespace: str = ""
    name: str = ""


class _Item(msgspec.Struct):
    metadata: _Metadata


class _List(_Item):
    items: list[_Item] | None = None


class _Sweeper:
    """Compares the cache with the API server, for one kind in one namespace or in all."""

    def __init__(self, api: Api, cache: Cache, kind: str, namespace: str | None, restart: Callable[[str], None]):
        self._api, self._cache, self._kind, self.namespace, self._restart = api, cache, kind, namespace, restart
        self.synced, self.kopf_started = asyncio.Event(), asyncio.Event()
        self._lacks_crd = False
        self._awaited: Versions = {}
        """What a list showed and the cache has not yet received."""
        self._awaited_since = 0.0

    async def run(self) -> NoReturn:
        pause = _FIRST_PAUSE
        while True:
            try:
                await self._sweep()
                pause = min(pause, _SWEEP_PERIOD if self.synced.is_set() else _SYNC_PAUSE)
            except FAILURES as failure:
                self._note_failure(failure)
                pause = min(pause, _RETRY_PAUSE)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self.kopf_started.wait()
            pause = _FIRST_PAUSE if self.kopf_started.is_set() else 4 * pause
            self.kopf_started.clear()

    async def _sweep(self) -> None:
        kind = self._kind
        text = await self._api.list(kind, self.namespace, labels=label_selector(kind), only_metadata=True)
        found = msgspec.json.decode(text, type=_List)
        heads = (item.metadata for item in found.items or ())
        listed = {(head.namespace, head.name): int(head.resource_version) for head in heads}
        for namespace, name in self._cache.retain(kind, self.namespace, listed, int(found.metadata.resource_version)):
            log.info("a sweep found that %s %s/%s has been deleted", kind, namespace, name)
        if self._lacks_crd:
            self._lacks_crd = False
            self._cache.unknown_kinds.discard(kind)
            self._restart(f"the CRD of {kind} has been installed")
        self._check_lag(listed)

    def _check_lag(self, listed: Versions) -> None:
        """Wait for the versions of one list at a time, so that objects that keep changing cannot prolong the wait."""
        if not self._awaited:
            self._awaited, self._awaited_since = listed, time.monotonic()
        self._awaited = {
            key: version
            for key, version in self._awaited.items()
            if key in listed and self._cache.version_of(self._kind, key) < version
        }
        if not self._awaited:
            self.synced.set()
        elif time.monotonic() > self._awaited_since + _LONGEST_LAG:
            self._awaited = {}
            self._restart(f"cannot watch each {self._kind}: no event comes for what has changed")

    def _note_failure(self, failure: Exception) -> None:
        self._awaited = {}
        is_missing = isinstance(failure, ApiError) and failure.status == HTTPStatus.NOT_FOUND
        self._lacks_crd |= is_missing
        if is_missing and self._kind == GROUPS:  # the only kind that is optional
            self._cache.unknown_kinds.add(GROUPS)
            self._cache.retain(GROUPS, self.namespace, {})
            self.synced.set()
        else:
            log.warning("cannot watch each %s: %s", self._kind, describe(failure))
