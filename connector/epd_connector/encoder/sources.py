"""This module lists where to look for an item that has no offer: memory, disks, then other encoders."""

import threading
import time

from epd_connector.contracts.failures import Reason, TransferError, logger
from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder.disk_cache import DiskCache, DiskCaches
from epd_connector.encoder.metadata import Fetch
from epd_connector.encoder.output import EncoderOutput
from epd_connector.encoder.receiver import Source, receive_output
from epd_connector.encoder.store import Store
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.link_pool import LinkPool
from epd_connector.transport.messages import Item, ReadItem, Welcome

PEER_TIMEOUT = 2.0
"""Seconds for a peer to say whether it has the item. Every new item waits for this, and could be computed instead."""
_EJECTION_TIME = 30.0
_MAX_EJECTED = 1024


class Peers:
    """This asks other encoders for an item, and ejects for a while one that fails."""

    def __init__(self, credentials: Credentials, settings: EncoderCacheSettings, stats: Stats) -> None:
        self._settings, self._stats = settings, stats
        self._links = LinkPool(credentials, settings.control_timeout)
        self._lock = threading.Lock()
        self._ejected: dict[Peer, float] = {}

    def ask(self, fetch: Fetch) -> EncoderOutput | None:
        for peer in fetch.others:
            if self._ejected.get(peer, 0) < time.monotonic() and (output := self._ask_one(peer, fetch)):
                return output
        return None

    def close(self) -> None:
        self._links.close()

    def _ask_one(self, peer: Peer, fetch: Fetch) -> EncoderOutput | None:
        start = time.monotonic()

        def exchange(link: Link, _: Welcome) -> EncoderOutput | None:
            link.send(ReadItem(fetch.identifier, unoffered=True))
            try:
                item = link.receive(Item)
            except TransferError as error:
                if error.reason is Reason.NOT_OFFERED:
                    return None
                raise
            link.deadline = start + self._settings.transfer_timeout
            limit = self._settings.cross_encoder_cache.read_buffer_size
            return receive_output(link, item, fetch.rows, limit)

        try:
            output = self._links.call(peer, start + min(PEER_TIMEOUT, self._settings.control_timeout), exchange)
        except TransferError as error:
            logger.warning("Could not ask the encoder at %s for %s: %s", peer.host, fetch.identifier, error)
            self._stats.count("failures", error.reason)
            if error.reason not in (Reason.TOO_LARGE, Reason.WRONG_LAYOUT):
                self._eject(peer)
            return None
        if output:
            self._stats.transferred("received", len(output.memory), time.monotonic() - start)
        return output

    def _eject(self, peer: Peer) -> None:
        with self._lock:
            self._ejected.pop(peer, None)
            self._ejected[peer] = time.monotonic() + _EJECTION_TIME
            if len(self._ejected) > _MAX_EJECTED:
                del self._ejected[next(iter(self._ejected))]


def for_a_consumer(settings: EncoderCacheSettings, disk_caches: DiskCaches) -> list[Source]:
    return _reading(disk_caches.shared, settings.buffer_size)


def for_an_encoder(
    settings: EncoderCacheSettings, memory: Store, disk_caches: DiskCaches, peers: Peers
) -> list[Source]:
    sharing = settings.cross_encoder_cache
    own = [lambda fetch: memory.ready(fetch.identifier), *_reading(disk_caches.offload, sharing.read_buffer_size)]
    return [*own, *_reading(disk_caches.shared, sharing.read_buffer_size), peers.ask] if sharing.enabled else own


def _reading(cache: DiskCache | None, limit: int) -> list[Source]:
    return [lambda fetch: cache.read(fetch.identifier, limit)] if cache else []
