"""Asks other encoders for an item that nobody offered."""

import threading
import time

from epd_connector.contracts.failures import Reason, TransferError, logger
from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder import tensors
from epd_connector.encoder.orders import Fetch
from epd_connector.encoder.output import Output
from epd_connector.transport.dialer import Dialer
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Item, ReadItem, Welcome

PEER_PATIENCE = 2.0
"""Seconds for a peer to say whether it has the item. Every new item waits for this, and could be computed instead."""
_SHUNNED_FOR = 30.0
_MOST_SHUNNED = 1024


class Peers:
    def __init__(self, credentials: Credentials, settings: EncoderCacheSettings, stats: Stats) -> None:
        self._settings, self._stats = settings, stats
        self._dialer = Dialer(credentials, settings.control_timeout)
        self._lock = threading.Lock()
        self._shunned: dict[Peer, float] = {}

    def ask(self, fetch: Fetch) -> Output | None:
        for peer in fetch.others:
            if self._shunned.get(peer, 0) < time.monotonic() and (output := self._ask_one(peer, fetch)):
                return output
        return None

    def close(self) -> None:
        self._dialer.close()

    def _ask_one(self, peer: Peer, fetch: Fetch) -> Output | None:
        start = time.monotonic()

        def exchange(link: Link, _: Welcome) -> Output | None:
            link.send(ReadItem(fetch.identifier, unoffered=True))
            try:
                item = link.receive(Item)
            except TransferError as error:
                if error.reason is Reason.NOT_OFFERED:
                    return None
                raise
            link.deadline = start + self._settings.transfer_timeout
            limit = self._settings.cross_encoder_cache.read_buffer_size
            return tensors.receive(link, item, fetch.rows, limit)

        try:
            output = self._dialer.call(peer, start + min(PEER_PATIENCE, self._settings.control_timeout), exchange)
        except TransferError as error:
            logger.warning("Could not ask the encoder at %s for %s: %s", peer.host, fetch.identifier, error)
            self._stats.count("failures", error.reason)
            if error.reason not in (Reason.TOO_LARGE, Reason.WRONG_LAYOUT):
                self._shun(peer)
            return None
        if output:
            self._stats.transferred("received", len(output.memory), time.monotonic() - start)
        return output

    def _shun(self, peer: Peer) -> None:
        with self._lock:
            self._shunned.pop(peer, None)
            self._shunned[peer] = time.monotonic() + _SHUNNED_FOR
            if len(self._shunned) > _MOST_SHUNNED:
                del self._shunned[next(iter(self._shunned))]
