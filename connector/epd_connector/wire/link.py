"""One connection between two ranks, which carries messages and bulk bytes."""

import socket
import ssl
import struct
from collections.abc import Sequence
from typing import TypeVar

from epd_connector.failures import Reason, TransferError
from epd_connector.wire.messages import MAX_MESSAGE, Message, Refusal, decode, encode
from epd_connector.wire.stream import Stream
from epd_connector.wire.tls import TlsStream

_LENGTH = struct.Struct("!I")

_M = TypeVar("_M", bound=Message)


class Link:
    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._tcp = Stream(connection, deadline)
        self._stream: Stream | TlsStream = self._tcp
        self.connect, self.interrupt, self.close = self._tcp.connect, self._tcp.interrupt, self._tcp.close

    @property
    def deadline(self) -> float:
        return self._tcp.deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self._tcp.deadline = deadline

    def encrypt(self, context: ssl.SSLContext) -> None:
        """Both ends call this at the same point, and all that follows is TLS."""
        self._stream = TlsStream(self._tcp, context)

    def send(self, message: Message, *payload: memoryview) -> None:
        body = encode(message)
        self.send_bytes([memoryview(_LENGTH.pack(len(body)) + body), *payload])

    def receive(self, kind: type[_M]) -> _M:
        """The next message, which must be of this kind. A refusal is raised."""
        (size,) = _LENGTH.unpack(self.receive_exactly(_LENGTH.size))
        if size > MAX_MESSAGE:
            raise TransferError(Reason.BAD_MESSAGE, f"a message of {size} bytes is over the limit of {MAX_MESSAGE}")
        message = decode(self.receive_exactly(size))
        if isinstance(message, kind):
            return message
        if isinstance(message, Refusal):
            raise TransferError(message.reason, message.detail)
        raise TransferError(Reason.BAD_MESSAGE, f"expected {kind.__name__}, got {type(message).__name__}")

    def receive_exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        self.receive_into([memoryview(data)])
        return data

    def send_bytes(self, buffers: Sequence[memoryview]) -> None:
        self._stream.send(buffers)

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        self._stream.receive_into(buffers)
