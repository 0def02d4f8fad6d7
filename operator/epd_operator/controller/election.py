"""Lets one replica work at a time, by a Lease.

The client library's election neither bounds its calls nor gives the Lease up, so a leader that is cut off would go on.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NoReturn

from epd_operator.kube.api import FAILURES, RESOURCES, Api, ApiError, describe
from epd_operator.render import Object

_DURATION, _PAUSE = 15, 2
_TENURE = 10
"""A leader stops well before another may start."""

log = logging.getLogger(__name__)


class Election:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seen: tuple[Object, float] = ({}, 0.0)

    async def lead(self, work: Callable[[], Coroutine[None, None, None]]) -> NoReturn:
        """Runs `work` afresh for each term."""
        try:
            while True:
                if since := await self._claim():
                    log.info("leading, as %s", self._identity)
                    async with asyncio.TaskGroup() as group:
                        working = group.create_task(work())
                        await self._hold(since)
                        working.cancel()
                    log.warning("could not renew the Lease, and stands by")
                await asyncio.sleep(_PAUSE)
        finally:
            await self._resign()

    async def _hold(self, since: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(since + _TENURE) as term:
                while True:
                    await asyncio.sleep(_PAUSE)
                    if renewed := await self._claim():
                        term.reschedule(renewed + _TENURE)
                    elif self._seen[0].get("holderIdentity") not in (None, self._identity):
                        return

    async def _claim(self) -> float | None:
        """Takes or renews the Lease, and returns the time from which that counts."""
        start = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(_TENURE / 2):
                lease = await self._api.get("Lease", self._namespace, self._name)
                if lease is None:
                    metadata = {"name": self._name, "namespace": self._namespace}
                    head = {"apiVersion": RESOURCES["Lease"].api_version, "kind": "Lease", "metadata": metadata}
                    await self._api.create(head | {"spec": self._held({})})
                elif self._is_free(lease.get("spec", {})):
                    await self._api.replace(lease | {"spec": self._held(lease.get("spec", {}))})
                else:
                    return None
        except FAILURES as failure:
            if not (isinstance(failure, ApiError) and failure.status == HTTPStatus.CONFLICT):
                log.warning("cannot claim the Lease %s: %s", self._name, describe(failure))
            return None
        return start

    def _is_free(self, spec: Object) -> bool:
        """By how long it has stood still on this clock, as another node's may be wrong."""
        now = asyncio.get_running_loop().time()
        if spec != self._seen[0]:
            self._seen = spec, now
        has_run_out = now > self._seen[1] + spec.get("leaseDurationSeconds", _DURATION)
        return bool(has_run_out) or spec.get("holderIdentity") in (None, "", self._identity)

    def _held(self, spec: Object) -> Object:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if spec.get("holderIdentity") != self._identity:
            spec = {"holderIdentity": self._identity, "acquireTime": now, "leaseDurationSeconds": _DURATION}
        return spec | {"renewTime": now}

    async def _resign(self) -> None:
        with suppress(*FAILURES):
            async with asyncio.timeout(_PAUSE):
                lease = await self._api.get("Lease", self._namespace, self._name)
                if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
                    await self._api.replace(lease | {"spec": {}})
