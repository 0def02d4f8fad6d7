"""One prefill rank: serves the pages of finished requests for as long as they are leased."""

from collections import deque
from collections.abc import Sequence

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import KVCacheSettings
from epd_connector.kv.holds import Holds
from epd_connector.kv.orders import Hold, Orders
from epd_connector.kv.pages import PagedCache
from epd_connector.kv.turns import Turns
from epd_connector.memory.copier import Copier
from epd_connector.memory.region import Region
from epd_connector.memory.streams import Mark
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.listener import listen
from epd_connector.transport.messages import Pages, ReadPages, Release, Renew, Welcome
from epd_connector.transport.server import RefusedError

_STEPS_REMEMBERED = 8


class PageSender:
    def __init__(
        self, peer: Peer, credentials: Credentials, settings: KVCacheSettings, cache: PagedCache, stats: Stats
    ) -> None:
        self.peer = peer
        self.holds = Holds(settings.lease_timeout, stats)
        self.copier = Copier(cache.device, settings.buffer_size, cache.largest_page)
        self._cache = cache
        self._turns = Turns()
        self._step = 0
        self._marks: deque[tuple[int, Mark]] = deque(maxlen=_STEPS_REMEMBERED)
        self._servers = listen(
            peer,
            credentials,
            settings,
            stats,
            welcome=Welcome(cache.heads),
            request=ReadPages,
            on_request=self._send,
            on_lease=self._update_lease,
        )

    def begin_step(self, orders: Orders) -> None:
        self._step = orders.step
        self.holds.add(orders.run, [(hold, self._computed(hold)) for hold in orders.holds])
        if orders.last_ended:
            self.holds.release_up_to(orders.last_ended)

    def end_step(self) -> None:
        """A hold comes a step or two after its pages. Marked only then, they would wait for other prompts' work."""
        if self._step:
            self._marks.append((self._step, self.copier.mark()))

    def close(self) -> None:
        self._servers.close()

    def _computed(self, hold: Hold) -> Mark:
        for step, mark in self._marks:
            if step >= hold.step:
                return mark
        return self.copier.mark()

    def _send(self, request: ReadPages, link: Link) -> int:
        with (
            self.holds.reading(request.lease, link.deadline) as lease,
            self._turns.taken(request.reader, link.deadline),
        ):
            return self._stream(self._regions(request, lease.hold), lease.computed, link)

    def _stream(self, regions: list[Region], computed: Mark, link: Link) -> int:
        """Decode takes a lane when it hears of the pages. Were that before this rank has its own, both could wait."""
        announced, size = False, sum(region.size for region in regions)

        def send(buffers: Sequence[memoryview]) -> None:
            nonlocal announced
            if not announced:
                announced = True
                link.send(Pages(size))
            link.send_bytes(buffers)

        try:
            self.copier.read(regions, send, computed, link.deadline)
        except TransferError as error:
            if announced:
                raise
            raise RefusedError(error.reason, error.detail) from None
        return size

    def _regions(self, request: ReadPages, hold: Hold) -> list[Region]:
        if request.prompt != hold.prompt:
            raise RefusedError(Reason.WRONG_PROMPT, "the lease is on the pages of another prompt")
        try:
            groups = zip(hold.blocks, request.positions, strict=True)
            blocks = [[held[position] for position in dict.fromkeys(wanted)] for held, wanted in groups]
            return self._cache.regions(blocks, [range(*heads) for heads in request.heads])
        except (KeyError, ValueError):
            raise RefusedError(Reason.WRONG_LAYOUT, "the lease does not cover the blocks asked for") from None
        except TransferError as error:
            raise RefusedError(error.reason, error.detail) from None

    def _update_lease(self, message: Renew | Release) -> None:
        if isinstance(message, Renew):
            self.holds.renew(message.lease)
        else:
            self.holds.release(message.lease)
