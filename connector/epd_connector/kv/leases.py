"""This module tracks the leases on one prefill rank's pages."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.metrics import Stats
from epd_connector.kv.metadata import LeasedBlocks, lease_number
from epd_connector.memory.streams import Event

MAX_AHEAD = 65536
"""A ticket can reach a peer before its lease reaches this rank, but not by more leases than an engine can have."""


@dataclass
class Lease:
    """A lease keeps one request's blocks until it is released or expires, and its last reader has ended."""

    leased: LeasedBlocks
    computed: Event
    end: float
    released: bool = False
    readers: int = 0


class LeaseTable:
    """The table holds one rank's leases by number. A peer's message may arrive before the lease that it names."""

    def __init__(self, lease_timeout: float, stats: Stats) -> None:
        self._lease_timeout, self._stats = lease_timeout, stats
        self._changed = threading.Condition()
        self._leases: dict[int, Lease] = {}
        self._released_early: set[int] = set()
        self._run = ""
        self._newest = 0

    def add(self, run: str, leases: list[tuple[LeasedBlocks, Event]]) -> None:
        """Add leases, each with the event at which its pages are computed."""
        with self._changed:
            self._run = run
            for leased, computed in leases:
                released = leased.number in self._released_early
                self._released_early.discard(leased.number)
                self._leases[leased.number] = Lease(leased, computed, time.monotonic() + self._lease_timeout, released)
                self._newest = leased.number
                self._changed.notify_all()

    def renew(self, name: str) -> None:
        with self._changed:
            if lease := self._leases.get(self._number(name)):
                lease.end = time.monotonic() + self._lease_timeout

    def release(self, name: str) -> None:
        with self._changed:
            number = self._number(name)
            if number > self._newest:
                self._released_early.add(number)
            elif lease := self._leases.get(number):
                lease.released = True

    def release_up_to(self, last: int) -> None:
        with self._changed:
            for number, lease in self._leases.items():
                lease.released |= number <= last

    @contextlib.contextmanager
    def reading(self, name: str, deadline: float) -> Iterator[Lease]:
        """The pages stay the request's until this ends, whatever happens to the lease."""
        with self._changed:
            number = self._number(name)
            self._changed.wait_for(lambda: number <= self._newest, deadline - time.monotonic())
            lease = self._leases.get(number)
            if lease is None or lease.released:
                raise TransferError(Reason.LEASE_ENDED, "the lease ran out, was released, or is from before a restart")
            lease.readers += 1
        try:
            yield lease
        finally:
            with self._changed:
                lease.readers -= 1

    def take_ended(self) -> set[str]:
        """Return the requests whose blocks this rank no longer needs. Each is named once."""
        now = time.monotonic()
        with self._changed:
            ended = [each for each in self._leases.values() if (each.released or each.end < now) and not each.readers]
            for lease in ended:
                del self._leases[lease.leased.number]
                if not lease.released:
                    self._stats.count("expired_leases")
        return {lease.leased.request_id for lease in ended}

    def _number(self, name: str) -> int:
        """Return a lease's number, or zero for a name that cannot be one of ours."""
        number = lease_number(self._run, name) or 0
        return number if number <= self._newest + MAX_AHEAD else 0
