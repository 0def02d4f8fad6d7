"""One TCP connection that carries messages and bulk bytes, each before a deadline."""

import contextlib
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from epd_connector.failures import Reason, TransferError
from epd_connector.wire.messages import MAX_MESSAGE, Message, Refusal, decode, encode

_LENGTH = struct.Struct("!I")
_TIMEVAL = struct.Struct("ll")
_IOV_MAX = 1024
_LONGEST_WAIT = 1e8

_M = TypeVar("_M", bound=Message)


class Link:
    """The socket blocks in the kernel, which also keeps the time.

    With Python's own timeouts a call returns after each few packets and must win the GIL back from the engine loop,
    which takes up to 5 ms each time. This way a thousand pages are one call.
    """

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self.deadline = deadline
        """By `time.monotonic`. Every call must end before it."""

    def send(self, message: Message) -> None:
        body = encode(message)
        self.send_bytes([memoryview(_LENGTH.pack(len(body)) + body)])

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
        self._move(buffers, socket.SO_SNDTIMEO, lambda some: self._socket.sendmsg(some, (), socket.MSG_NOSIGNAL))

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        self._move(buffers, socket.SO_RCVTIMEO, lambda some: self._socket.recvmsg_into(some, 0, socket.MSG_WAITALL)[0])

    def interrupt(self) -> None:
        """From another thread: make the call in progress, and any later one, fail."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _move(
        self, buffers: Sequence[memoryview], timeout_option: int, call: Callable[[list[memoryview]], int]
    ) -> None:
        for start in range(0, len(buffers), _IOV_MAX):
            rest = _skip(buffers[start : start + _IOV_MAX], 0)
            while rest:
                try:
                    self._socket.setsockopt(socket.SOL_SOCKET, timeout_option, self._time_left())
                    moved = call(rest)
                except BlockingIOError:
                    continue  # the kernel's timer ran out, which `_time_left` now reports
                except OSError as error:
                    raise TransferError(Reason.PEER_LOST, str(error)) from error
                if not moved:
                    raise TransferError(Reason.PEER_LOST, "the peer closed the connection")
                rest = _skip(rest, moved)

    def _time_left(self) -> bytes:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TransferError(Reason.TIMEOUT, "the peer did not answer in time")
        return _TIMEVAL.pack(*divmod(int(min(left, _LONGEST_WAIT) * 1e6) + 1, 1_000_000))  # zero would mean no limit


def _skip(buffers: Sequence[memoryview], size: int) -> list[memoryview]:
    for index, buffer in enumerate(buffers):
        if size < len(buffer):
            return [buffer[size:], *buffers[index + 1 :]]
        size -= len(buffer)
    return []
