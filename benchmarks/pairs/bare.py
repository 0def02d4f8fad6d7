"""Raw TCP: one byte asks, and one call moves all the bytes between two unbroken buffers."""

import socket
from multiprocessing.connection import Connection

from benchmarks.pairs.work import HOST, Arena, Work


class Producer:
    def __init__(self, work: Work, channel: Connection) -> None:
        self._arena = Arena(Work(work.piece, work.count), "producer")
        self.prepare = self._arena.fill
        with socket.create_server((HOST, 0)) as listener:
            channel.send(listener.getsockname())
            self._socket = listener.accept()[0]
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def serve(self) -> None:
        self._socket.recv(1)
        self._socket.sendall(self._arena.words)


class Consumer:
    def __init__(self, work: Work, channel: Connection) -> None:
        self._arena = Arena(Work(work.piece, work.count), "consumer")
        self.check = self._arena.check
        self._socket = socket.create_connection(channel.recv())
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fetch(self, _: int) -> None:
        rest = self._arena.words.data.cast("B")
        self._socket.sendall(b"?")
        while rest:
            if not (received := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the producer has gone")
            rest = rest[received:]
