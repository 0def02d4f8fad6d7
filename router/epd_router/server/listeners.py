"""This serves an application on a port, within the bounds on connections."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Any

from aiohttp import web

from epd_router.server.connections import ClientConnection, ConnectionLimiter, connection_of

BACKLOG = 2048
FLUSH_TIMEOUT = 5.0
_READ_BUFFER_SIZE = 8 << 10
"""A connection raises it for a body while there are few others."""


Drain = Callable[[Callable[[], bool]], Awaitable[None]]
"""This returns when the requests have ended. It is given a way to tell whether the port still has connections."""


@asynccontextmanager
async def listening(
    application: web.Application, host: str | None, port: int, limiter: ConnectionLimiter, drain: Drain | None = None
) -> AsyncIterator[int]:
    """Serve the application on the yielded port. When the context ends, stop accepting and then drain."""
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
            lambda: ClientConnection(limiter, server()), host, port, backlog=BACKLOG
        )
        with closing(sockets):
            yield sockets.sockets[0].getsockname()[1]
        if drain:  # aiohttp's own shutdown stops reading, which would strand a request that is still being uploaded
            await drain(lambda: bool(server.connections))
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
