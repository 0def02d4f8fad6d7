"""This module serves one prefill rank's pages of finished requests for as long as they are leased."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.ranks import MAX_TRANSFERS_PER_ENGINE
from epd_connector.contracts.settings import KVCacheSettings
from epd_connector.kv.metadata import KVMetadata, LeasedBlocks
from epd_connector.kv.pages import PagedCache
from epd_connector.memory.copier import Copier
from epd_connector.memory.region import Region
from epd_connector.memory.streams import Event
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Pages, ReadPages, Release, Renew, Welcome
from epd_connector.transport.server import Server

_STEPS_REMEMBERED = 8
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

    def update(self, message: Renew | Release) -> None:
        with self._changed:
            number = self._number(message.lease)
            if lease := self._leases.get(number):
                if isinstance(message, Renew):
                    lease.end = time.monotonic() + self._lease_timeout
                else:
                    lease.released = True
            elif isinstance(message, Release) and number > self._newest:
                self._released_early.add(number)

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
        run, _, digits = name.partition(".")
        number = int(digits) if run == self._run and digits.isdecimal() else 0
        return number if number <= self._newest + MAX_AHEAD else 0


class PageSender:
    """The sender owns one prefill rank's leases and ports, and streams pages from where they are."""

    def __init__(
        self, peer: Peer, credentials: Credentials, settings: KVCacheSettings, cache: PagedCache, stats: Stats
    ) -> None:
        self.peer = peer
        self.leases = LeaseTable(settings.lease_timeout, stats)
        self.copier = Copier(cache.device, settings.buffer_size, cache.largest_page)
        self._cache = cache
        self._reader_limit = _ReaderLimit()
        self._step = 0
        self._events: deque[tuple[int, Event]] = deque(maxlen=_STEPS_REMEMBERED)
        self._server = Server(
            peer,
            credentials,
            settings,
            stats,
            welcome=Welcome(cache.heads),
            request=ReadPages,
            on_request=self._send,
            on_lease=self.leases.update,
        )

    def begin_step(self, metadata: KVMetadata) -> None:
        self._step = metadata.step
        self.leases.add(metadata.run, [(leased, self._computed(leased)) for leased in metadata.leases])
        if metadata.last_ended:
            self.leases.release_up_to(metadata.last_ended)

    def end_step(self) -> None:
        """Record the step's event. A lease comes a step or two later, when one would also cover other prompts."""
        if self._step:
            self._events.append((self._step, self.copier.record_event()))

    def close(self) -> None:
        self._server.close()

    def _computed(self, leased: LeasedBlocks) -> Event:
        for step, event in self._events:
            if step >= leased.step:
                return event
        return self.copier.record_event()

    def _send(self, request: ReadPages, link: Link) -> int:
        def send(buffers: Sequence[memoryview]) -> None:
            # Decode takes a staging buffer on Pages. Were that before this rank has one, each could wait for the other.
            if not link.has_sent:
                link.send(Pages(size))
            link.send_bytes(buffers)

        with (
            self.leases.reading(request.lease, link.deadline) as lease,
            self._reader_limit.slot(request.reader, link.deadline),
        ):
            regions = self._regions(request, lease.leased)
            size = sum(region.size for region in regions)
            self.copier.read(regions, send, lease.computed, link.deadline)
        return size

    def _regions(self, request: ReadPages, leased: LeasedBlocks) -> list[Region]:
        if request.prompt != leased.prompt:
            raise TransferError(Reason.WRONG_PROMPT, "the lease is on the pages of another prompt")
        try:
            groups = zip(leased.blocks, request.positions, strict=True)
            blocks = [[held[position] for position in dict.fromkeys(wanted)] for held, wanted in groups]
            return self._cache.regions(blocks, [range(*heads) for heads in request.heads])
        except (KeyError, ValueError):
            raise TransferError(Reason.WRONG_LAYOUT, "the lease does not cover the blocks asked for") from None


class _ReaderLimit:
    """This keeps one decode engine, which may freeze at any moment, from holding all of a rank's staging buffers."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[str] = []

    @contextlib.contextmanager
    def slot(self, reader: str, deadline: float) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._readers.count(reader) < MAX_TRANSFERS_PER_ENGINE, deadline - time.monotonic()
            ):
                raise TransferError(Reason.TIMEOUT, "the consumer's other transfers did not end in time")
            self._readers.append(reader)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(reader)
                self._changed.notify_all()
