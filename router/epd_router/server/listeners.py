"""This serves an application on a port, within the bounds on connections."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from epd_router.server.connections import ClientConnection, ConnectionLimiter, connection_of

BACKLOG = 2048
FLUSH_TIMEOUT = 5.0
_READ_BUFFER_SIZE = 8 << 10
"""A connection raises it for a body while there are few others."""


@dataclass(frozen=True)
class Listener:
    """This is an open port and the connections that came to it."""

    _sockets: asyncio.Server
    _server: web.Server

    @property
    def port(self) -> int:
        return int(self._sockets.sockets[0].getsockname()[1])

    def has_connections(self) -> bool:
        return bool(self._server.connections)

    def stop_accepting(self) -> None:
        self._sockets.close()


@asynccontextmanager
async def listening(
    application: web.Application, host: str | None, port: int, connections: ConnectionLimiter
) -> AsyncIterator[Listener]:
    """Serve the application until the context ends."""
    runner = web.AppRunner(
        application,
        handler_cancellation=True,  # which carries a client's disconnect through to the engines
        auto_decompress=False,  # or aiohttp would inflate even the body of a request that was refused
        read_bufsize=_READ_BUFFER_SIZE,
        access_log=None,
        shutdown_timeout=FLUSH_TIMEOUT,
    )
    await runner.setup()
    try:
        server = runner.server
        assert server
        _announce_requests(server)
        sockets = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(connections, server()), host, port, backlog=BACKLOG
        )
        with closing(sockets):
            yield Listener(sockets, server)
    finally:
        await runner.cleanup()


def _announce_requests(server: web.Server) -> None:
    """Tell each connection when a request of its begins.

    A middleware would run a turn of the event loop later, when more of the body may have been taken for a head.
    """
    make = server.request_factory

    def make_and_announce(*arguments: Any) -> web.BaseRequest:
        if connection := connection_of(request := make(*arguments)):
            connection.begin(request)
        return request

    server.request_factory = make_and_announce
