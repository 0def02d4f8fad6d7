"""This module implements a producing rank's control port, where leases are renewed and released.

CurveZMQ authenticates and encrypts it, with both key pairs derived from the cluster's key. Messages go one way: a lost
one only means that the lease runs out by itself, or early, and the consumer then recomputes.
"""

import contextlib
import threading
from collections.abc import Callable

import zmq
from zmq.utils import z85

from epd_connector.contracts.failures import TransferError, logger
from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.keys import ClusterKey
from epd_connector.transport.messages import Release, Renew, decode

_MAX_MESSAGE = 4096
_MAX_QUEUED = 4096

Socket = zmq.Socket[bytes]


def connect(context: zmq.Context[Socket], peer: Peer, key: ClusterKey) -> Socket:
    """Return a socket that queues messages for the peer while ZeroMQ's own thread connects."""
    socket = context.socket(zmq.PUSH)
    socket.curve_publickey, socket.curve_secretkey = _key_pair(key, "consumer")
    socket.curve_serverkey = _key_pair(key, "producer")[0]
    socket.sndhwm, socket.linger, socket.reconnect_ivl_max = _MAX_QUEUED, 0, 2000
    socket.ipv6 = ":" in peer.host
    try:
        socket.connect(_endpoint(peer))
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


class ControlServer:
    """This server hands each lease message from a holder of the cluster's key to its handler."""

    def __init__(self, peer: Peer, key: ClusterKey, timeout: float, handler: Callable[[Renew | Release], None]) -> None:
        self._handler = handler
        self._consumer_key = z85.decode(_key_pair(key, "consumer")[0])
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.linger = 0
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")  # where ZeroMQ asks whether to let a caller in (its RFC 27)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.curve_secretkey = _key_pair(key, "producer")[1]
        self._inbox.curve_server = True
        self._inbox.maxmsgsize, self._inbox.rcvhwm = _MAX_MESSAGE, _MAX_QUEUED
        self._inbox.handshake_ivl = min(int(timeout * 1000) + 1, 1 << 30)
        self._inbox.tcp_keepalive = 1
        self._inbox.ipv6 = ":" in peer.host
        try:
            self._inbox.bind(_endpoint(peer))
        except zmq.ZMQError as error:
            self._context.destroy()
            raise OSError(error.errno, f"{error.strerror}") from error
        self._thread = threading.Thread(target=self._serve, name="epd-control", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._context.term()
        self._thread.join()

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self._zap, zmq.POLLIN)
        poller.register(self._inbox, zmq.POLLIN)
        with self._zap, self._inbox, contextlib.suppress(zmq.ContextTerminated):
            while True:
                for socket, _ in poller.poll():
                    if socket is self._zap:
                        self._authenticate()
                    else:
                        self._deliver(self._inbox.recv())

    def _authenticate(self) -> None:
        version, request, *_, public_key = self._zap.recv_multipart()
        status = b"200" if public_key == self._consumer_key else b"400"
        self._zap.send_multipart([version, request, status, b"", b"", b""])

    def _deliver(self, data: bytes) -> None:
        try:
            message = decode(data)
        except TransferError as error:
            logger.warning("Ignored a message on the control port: %s", error)
            return
        if isinstance(message, Renew | Release):
            self._handler(message)


def _key_pair(key: ClusterKey, side: str) -> tuple[bytes, bytes]:
    secret = z85.encode(key.derive(f"control {side}"))
    return zmq.curve_public(secret), secret


def _endpoint(peer: Peer) -> str:
    return f"tcp://[{peer.host}]:{peer.control}" if ":" in peer.host else f"tcp://{peer.host}:{peer.control}"
