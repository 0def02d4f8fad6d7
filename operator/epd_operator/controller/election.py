"""Lets one replica work at a time, by the client library's election on a Lease.

The library neither bounds its calls nor releases the Lease, and it goes by the wall clock. So here each call has a
timeout, a term ends 10 s after the start of its last renewal, which is 5 s before another replica may take over, and a
leader that stops releases the Lease.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from kubernetes.aio.client import ApiException, V1Lease, V1LeaseSpec, V1ObjectMeta
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from epd_operator.kube.api import FAILURES, Api, describe

_LEASE_DURATION, _RENEW_DEADLINE, _RETRY_PERIOD = 15, 10, 2

log = logging.getLogger(__name__)


class _Lock(LeaseLock):  # type: ignore[misc]
    async def create(self, name: str, namespace: str, election_record: Any) -> bool:
        """Create the Lease. The library's own method passes `pretty=True`, which its client refuses with an error."""
        lease = V1Lease(metadata=V1ObjectMeta(name=name), spec=self.update_lease(election_record))
        try:
            await self.api_instance.create_namespaced_lease(namespace, lease)
        except ApiException as error:
            log.warning("cannot claim the Lease %s: %s", name, error.reason)
            return False
        return True

    async def release(self) -> None:
        """Empty the Lease if it is ours, so that the next replica need not wait for it to expire."""
        with suppress(*FAILURES, ApiException):
            async with asyncio.timeout(_RETRY_PERIOD):
                is_found, record = await self.get(self.name, self.namespace)
                if is_found and record.holder_identity == self.identity:
                    self.lease_reference.spec = V1LeaseSpec()
                    await self.api_instance.replace_namespaced_lease(self.name, self.namespace, self.lease_reference)


class Election(LeaderElection):  # type: ignore[misc]
    """Runs `work` afresh for each term in which this replica holds the Lease."""

    def __init__(self, api: Api, namespace: str, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._lock = _Lock(name, namespace, f"{socket.gethostname()}_{secrets.token_hex(4)}", api.client)
        super().__init__(Config(self._lock, _LEASE_DURATION, _RENEW_DEADLINE, _RETRY_PERIOD, work, None))
        self._work = work
        self._observed_at = self._term_ends = 0.0
        self._term: asyncio.Timeout | None = None

    async def run(self) -> NoReturn:
        try:
            while True:
                await self.acquire()
                log.info("leading, as %s", self._lock.identity)
                async with asyncio.TaskGroup() as group:
                    working = group.create_task(self._work())
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(self._term_ends) as self._term:
                            await self.renew_loop()
                    self._term = None
                    working.cancel()
                log.warning("could not renew the Lease, and stands by")
        finally:
            await self._lock.release()

    async def try_acquire_or_renew(self) -> bool:
        """Make the library's attempt with a timeout, and move the end of the term by its outcome."""
        clock = asyncio.get_running_loop().time
        start, earlier = clock(), self.observed_record
        # A step of the wall clock must not make another replica's Lease look expired.
        self.observed_time_milliseconds = 1000 * (time.time() - (start - self._observed_at))
        is_held = False
        try:
            async with asyncio.timeout(_RENEW_DEADLINE / 2):
                is_held = await super().try_acquire_or_renew()
        except FAILURES as failure:
            log.warning("cannot claim the Lease %s: %s", self._lock.name, describe(failure))
        if self.observed_record is not earlier:
            self._observed_at = clock()
        if is_held:
            self._term_ends = start + _RENEW_DEADLINE
        elif self.observed_record and self.observed_record.holder_identity != self._lock.identity:
            self._term_ends = start
        if self._term and not self._term.expired():
            self._term.reschedule(self._term_ends)
        return is_held
