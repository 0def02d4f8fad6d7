"""Bounds what clients' connections hold before a request counts for any limit: their number, heads and time."""

import asyncio
import time
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.streams import EMPTY_PAYLOAD

from epd_router.errors import ApiError

SPARE_CONNECTIONS = 1024
"""How many there may be beside one for each request in flight."""
MAX_HEAD_SIZE = 32 << 10
CLIENT_TIMEOUT = 60.0
"""A head must arrive in this time, and a body must not pause for longer."""
_CHECKS_A_TIMEOUT = 20
_LAST_WORD_TIMEOUT = 0.1
_LARGEST_READ = 256 << 10
_ALL_READS = 16 << 20


class ConnectionLimiter:
    """A new connection is never refused. It takes the place of the one that has been of no use for longest."""

    def __init__(self, max_in_flight: int) -> None:
        self._most = max_in_flight + SPARE_CONNECTIONS
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, float] = {}
        """Those with no request in flight, and since when their clients have been awaited, in that order."""
        self.buffer = memoryview(bytearray(_LARGEST_READ))

    @property
    def read_size(self) -> int:
        """Every connection can be read before any handler counts what came, so many get less each."""
        return min(_LARGEST_READ, _ALL_READS // (len(self.open) + 1))

    def add(self, connection: "Connection") -> None:
        if len(self.open) >= self._most and self.waiting:
            message = f"The router has {self._most} connections, and this one had waited longest for its request"
            next(iter(self.waiting)).shed(ApiError.of(408, message))
        self.open.add(connection)
        self.waiting[connection] = time.monotonic()

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.waiting.pop(connection, None)

    async def watch(self) -> None:
        """Shed those whose request has stopped. Idle ones stay, or a proxy could send a request into the close."""
        while True:
            await asyncio.sleep(CLIENT_TIMEOUT / _CHECKS_A_TIMEOUT)
            oldest = time.monotonic() - CLIENT_TIMEOUT
            for connection in [one for one, since in self.waiting.items() if since < oldest and one.is_mid_request]:
                connection.shed(ApiError.of(408, f"The rest of the request did not arrive in {CLIENT_TIMEOUT:g} s"))


class Connection(asyncio.BufferedProtocol):
    """A client's socket, in front of aiohttp, which bounds each header but not their sum, nor requests sent ahead."""

    def __init__(self, connections: ConnectionLimiter, handler: web.RequestHandler) -> None:
        self._all, self._handler = connections, handler
        self._transport: asyncio.Transport
        self._body: StreamReader = EMPTY_PAYLOAD
        self._body_length = 0
        self._head_size = 0
        """Bytes since a request began or its body grew. They are heads, trailers, or requests that were sent ahead."""
        self.shed_with: int | None = None

    @property
    def is_mid_request(self) -> bool:
        return bool(self._head_size) or not self._body.is_eof()

    def begin(self, request: web.BaseRequest) -> None:
        """Take note that aiohttp turns to this request, whose head is here."""
        self._body, self._body_length = request.content, request.content_length or 0
        if not self._body.is_eof():
            self._body.set_read_chunk_size(self._all.read_size)
        if not self._has_queue():
            if self._head_size >= MAX_HEAD_SIZE:
                self._transport.resume_reading()
            self._head_size = 0

    def protect(self) -> None:
        """Keep the connection from being shed while its request is in flight."""
        self._all.waiting.pop(self, None)

    def expose(self) -> None:
        """Put the connection last in the line of those that can be shed."""
        self._all.waiting.pop(self, None)
        if self in self._all.open:
            self._all.waiting[self] = time.monotonic()

    def shed(self, error: ApiError) -> None:
        self._all.remove(self)
        self.shed_with = error.status
        if self.is_mid_request and not self._transport.is_closing():
            self._transport.write(_last_response(error))
        self._transport.close()
        asyncio.get_running_loop().call_later(_LAST_WORD_TIMEOUT, self._transport.abort)

    def _has_queue(self) -> bool:
        """Whether requests have been parsed that aiohttp has not turned to. It has no public way to tell."""
        return bool(self._handler._messages)

    # Called by the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all.add(self)
        self._handler.connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        if not self.is_mid_request:
            return self._all.buffer[: max(self._all.read_size, MAX_HEAD_SIZE)]
        of_body = min(self._body_length - self._body.total_bytes, self._all.read_size)
        return self._all.buffer[: max(of_body, MAX_HEAD_SIZE - self._head_size, 1)]

    def buffer_updated(self, nbytes: int) -> None:
        was_idle, was_open = not self.is_mid_request, not self._body.is_eof()
        body_size = self._body.total_bytes
        # The first read of a request can bring much of its body, which is passed on only once a head has been found.
        first = min(nbytes, MAX_HEAD_SIZE) if was_idle else nbytes
        self._handler.data_received(bytes(self._all.buffer[:first]))
        if first < nbytes and self._has_queue():
            self._handler.data_received(bytes(self._all.buffer[first:nbytes]))
        has_moved = was_open and (self._body.total_bytes > body_size or self._body.is_eof())
        self._head_size = 0 if has_moved else self._head_size + nbytes
        if self in self._all.waiting and (was_idle or has_moved):
            self.expose()
        if self._head_size < MAX_HEAD_SIZE:
            return
        if self._has_queue():
            self._transport.pause_reading()
        else:
            self.shed(ApiError.of(431, f"The request's headers are larger than {MAX_HEAD_SIZE} bytes"))

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self)
        self._handler.connection_lost(exc)


def connection_of(request: web.BaseRequest) -> Connection | None:
    """Return the request's connection, unless it is closed already."""
    protocol = request.transport.get_protocol() if request.transport else None
    return protocol if isinstance(protocol, Connection) else None


def _last_response(error: ApiError) -> bytes:
    head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nConnection: close\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(error.body)}\r\n\r\n".encode() + error.body
