"""This module is the holder's side of a lease: it renews the lease while a request queues, and releases it."""

import threading
import time
from collections import deque
from dataclasses import dataclass

import zmq

from epd_connector.contracts.failures import logger
from epd_connector.contracts.handoff import Offer, Peer, Ticket
from epd_connector.contracts.keys import ClusterKey
from epd_connector.transport import control
from epd_connector.transport.messages import Release, Renew, encode

MAX_PEERS = 256
MAX_UNSENT = 65536
_RENEWALS_PER_LEASE = 3
_SHORTEST_RENEWAL = 0.01
_LINGER_MS = 200


@dataclass
class _Kept:
    ticket: Ticket
    due: float


class LeaseKeeper:
    """The keeper sends renewals and releases to producers.

    Every method returns at once and may be called from any thread, as the sockets belong to a thread of its own.
    """

    def __init__(self, key: ClusterKey, control_timeout: float, pause: float = 0) -> None:
        """With a `pause` after each turn, a busy caller's messages go in batches, and share the thread's wake-ups."""
        self._key, self._control_timeout, self._pause = key, control_timeout, pause
        self._changed = threading.Condition()
        self._kept: dict[str, _Kept] = {}
        self._unsent: deque[tuple[Peer, Renew | Release]] = deque(maxlen=MAX_UNSENT)
        self._closed = False
        self._context: zmq.Context[control.Socket] = zmq.Context()
        self._sockets: dict[Peer, tuple[control.Socket, float]] = {}
        self._thread = threading.Thread(target=self._run, name="epd-leases", daemon=True)
        self._thread.start()

    def keep(self, ticket: Ticket) -> None:
        """Renew the lease until it is released."""
        with self._changed:
            self._kept[ticket.lease] = _Kept(ticket, due=0)  # at once, as nobody knows how long it took to get here
            self._changed.notify()

    def release(self, handle: Ticket | Offer) -> None:
        peers = handle.peers if isinstance(handle, Ticket) else (handle.peer,)
        with self._changed:
            self._kept.pop(handle.lease, None)
            self._unsent.extend((peer, Release(handle.lease)) for peer in peers)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        closed = False
        while not closed:
            with self._changed:
                if not self._unsent and not self._closed:
                    self._changed.wait(self._time_to_next_deadline())
                self._queue_renewals()
                messages, closed = list(self._unsent), self._closed
                self._unsent.clear()
            for peer, message in messages:
                self._send(peer, message)
            self._close_idle_sockets()
            if self._pause:
                time.sleep(self._pause)
        self._context.destroy(linger=_LINGER_MS)

    def _time_to_next_deadline(self) -> float | None:
        deadlines = [kept.due for kept in self._kept.values()] + [until for _, until in self._sockets.values()]
        return min(max(0, min(deadlines) - time.monotonic()), 3600) if deadlines else None

    def _queue_renewals(self) -> None:
        now = time.monotonic()
        for lease, kept in self._kept.items():
            if kept.due <= now:
                kept.due = now + max(kept.ticket.lease_timeout / _RENEWALS_PER_LEASE, _SHORTEST_RENEWAL)
                self._unsent.extend((peer, Renew(lease)) for peer in kept.ticket.peers)

    def _send(self, peer: Peer, message: Renew | Release) -> None:
        try:
            socket = self._sockets.pop(peer)[0] if peer in self._sockets else self._connect(peer)
            self._sockets[peer] = socket, time.monotonic() + self._control_timeout
            socket.send(encode(message), zmq.NOBLOCK)
        except zmq.ZMQError as error:
            logger.warning("Could not reach the control port %s:%d: %s", peer.host, peer.control, error)

    def _connect(self, peer: Peer) -> control.Socket:
        if len(self._sockets) >= MAX_PEERS:
            self._sockets.pop(next(iter(self._sockets)))[0].close()
        return control.connect(self._context, peer, self._key)

    def _close_idle_sockets(self) -> None:
        """This also gives up on messages that a peer has not taken within the control timeout."""
        now = time.monotonic()
        for peer in [peer for peer, (_, until) in self._sockets.items() if until <= now]:
            self._sockets.pop(peer)[0].close()
