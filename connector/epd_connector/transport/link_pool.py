"""This module pools a consuming rank's links to producers, so that most transfers need no handshake."""

import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.handoff import Peer
from epd_connector.transport.handshake import Credentials, client_handshake
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Welcome
from epd_connector.transport.stream import family_of

MAX_IDLE_LINKS = 64
REUSE_WITHIN = 60.0

_T = TypeVar("_T")


@dataclass(eq=False)
class _Connection:
    peer: Peer
    link: Link
    welcome: Welcome
    last_used: float = 0.0


class LinkPool:
    """The pool connects to producers on demand, and keeps a bounded number of idle links for reuse."""

    def __init__(self, credentials: Credentials, control_timeout: float) -> None:
        self._credentials = credentials
        self._control_timeout = control_timeout
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []
        self._open: set[Link] = set()
        self._closed = False

    def call(self, peer: Peer, deadline: float, exchange: Callable[[Link, Welcome], _T]) -> _T:
        """Run `exchange`, which must be safe to repeat, on a link to the peer."""
        if kept := self._take(peer):
            try:
                return self._use(kept, deadline, exchange)
            except TransferError as error:
                if error.reason != Reason.PEER_LOST:  # else the peer may only have restarted, or closed an idle link
                    raise
        return self._use(self._connect(peer, deadline), deadline, exchange)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for link in self._open:
                link.interrupt()
            idle, self._idle = self._idle, []
        for connection in idle:
            self._drop(connection.link)

    def _use(self, connection: _Connection, deadline: float, exchange: Callable[[Link, Welcome], _T]) -> _T:
        connection.link.deadline = deadline
        try:
            result = exchange(connection.link, connection.welcome)
            connection.link.end_exchange()
        except BaseException:
            self._drop(connection.link)  # bytes of this exchange may still arrive on it
            raise
        connection.last_used = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            surplus = self._idle.pop(0) if self._closed or len(self._idle) > MAX_IDLE_LINKS else None
        if surplus:
            self._drop(surplus.link)
        return result

    def _take(self, peer: Peer) -> _Connection | None:
        with self._lock:
            stale = [each for each in self._idle if each.last_used < time.monotonic() - REUSE_WITHIN]
            self._idle = [each for each in self._idle if each not in stale]
            if found := next((each for each in reversed(self._idle) if each.peer == peer), None):
                self._idle.remove(found)
        for connection in stale:
            self._drop(connection.link)
        return found

    def _connect(self, peer: Peer, deadline: float) -> _Connection:
        link = Link(socket.socket(family_of(peer.host)), min(deadline, time.monotonic() + self._control_timeout))
        with self._lock:
            self._open.add(link)
            if self._closed:
                link.interrupt()
        try:
            link.connect((peer.host, peer.data))
            return _Connection(peer, link, client_handshake(link, self._credentials))
        except BaseException:
            self._drop(link)
            raise

    def _drop(self, link: Link) -> None:
        with self._lock:
            self._open.discard(link)
            link.close()
