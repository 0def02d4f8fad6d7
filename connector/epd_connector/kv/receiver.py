"""One decode rank: pulls its heads of a prompt's pages straight into the blocks that the scheduler set aside."""

import functools

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.metrics import Outcome, Stats
from epd_connector.contracts.ranks import MAX_TRANSFERS_PER_ENGINE
from epd_connector.contracts.settings import KVCacheSettings
from epd_connector.kv import sharding
from epd_connector.kv.orders import Load, Orders
from epd_connector.kv.pages import PagedCache
from epd_connector.memory.copier import Copier
from epd_connector.memory.streams import Mark
from epd_connector.transport.dialer import Dialer
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Pages, ReadPages, Welcome
from epd_connector.transport.puller import Part, Puller

SMALLEST_STRIPE = 16 << 20


class PageReceiver:
    """A load is reported only once its thread has stopped writing, so late bytes never reach a reused block."""

    def __init__(
        self,
        rank: int,
        tp_size: int,
        credentials: Credentials,
        settings: KVCacheSettings,
        cache: PagedCache,
        stats: Stats,
    ) -> None:
        self.copier = Copier(cache.device, settings.buffer_size, cache.largest_page)
        self._rank, self._tp_size, self._cache = rank, tp_size, cache
        self._run = ""
        self._dialer = Dialer(credentials, settings.control_timeout)
        self._puller = Puller(settings.transfer_timeout, stats)

    def begin_step(self, orders: Orders) -> None:
        self._run = orders.run
        for load in orders.loads:
            self._puller.start(load.request_id, load.ticket.peers[0], self._parts(load, self.copier.mark()))
        if orders.loads and orders.patience:
            self._puller.wait(orders.patience)

    def take_outcomes(self) -> list[Outcome]:
        return self._puller.take_outcomes()

    def close(self) -> None:
        self._dialer.close()
        self._puller.close()

    def _parts(self, load: Load, blocks_free: Mark) -> list[Part]:
        """One TCP connection is held to about one core's speed, so a long prompt's layers are dealt to several."""
        peers, layers = load.ticket.peers, len(self._cache.layers)
        sources = sharding.sources(self._rank, self._tp_size, len(peers))
        links = min(MAX_TRANSFERS_PER_ENGINE, self._cache.size_of(load.blocks) // SMALLEST_STRIPE)
        stripes = max(1, min(links // len(sources), layers))
        return [
            Part(peers[source], functools.partial(self._pull, load, source, range(first, layers, stripes), blocks_free))
            for source in sources
            for first in range(stripes)
        ]

    def _pull(self, load: Load, source: int, layers: range, blocks_free: Mark, deadline: float) -> int:
        read = functools.partial(self._read, load, source, layers, blocks_free)
        return self._dialer.call(load.ticket.peers[source], deadline, read)

    def _read(self, load: Load, source: int, layers: range, blocks_free: Mark, link: Link, welcome: Welcome) -> int:
        shares = self._shares(source, len(load.ticket.peers), layers, welcome)
        regions = self._cache.regions([list(group.values()) for group in load.blocks], [each.mine for each in shares])
        size = sum(region.size for region in regions)
        if not size:  # this source only has copies of heads that come from another
            return 0
        positions = tuple(tuple(group) for group in load.blocks)
        heads = tuple((share.theirs.start, share.theirs.stop) for share in shares)
        link.send(ReadPages(self._run, load.ticket.lease, load.ticket.prompt, positions, heads))
        if (offered := link.receive(Pages).size) != size:
            raise TransferError(Reason.WRONG_LAYOUT, f"the blocks take {size} bytes here and {offered} on the producer")
        self.copier.write(regions, link.receive_into, blocks_free, link.deadline)
        return size

    def _shares(self, source: int, prefill_tp: int, wanted: range, welcome: Welcome) -> list[sharding.Share]:
        """For each layer, what comes from this source."""
        if len(welcome.heads) != len(self._cache.heads):
            raise TransferError(Reason.WRONG_LAYOUT, "the producer has another number of layers")
        layers = list(zip(self._cache.heads, welcome.heads, strict=True))
        found = {
            heads: share
            for heads in set(layers)
            for share in sharding.shares(self._rank, self._tp_size, prefill_tp, *heads)
            if share.source == source
        }
        nothing = sharding.Share(source, range(0), range(0))
        return [found.get(heads, nothing) if index in wanted else nothing for index, heads in enumerate(layers)]
