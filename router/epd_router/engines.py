"""HTTP calls to engines."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import msgspec

from epd_connector.keys import ClusterKey
from epd_router.errors import EngineFailure, engine_error
from epd_router.media.parts import Json
from epd_router.pods import Engine
from epd_router.replies import Stream, Whole

CONNECT_TIMEOUT = 5.0
# vLLM closes a connection that has been idle for 5 s, and a request sent at that moment would be lost.
KEEP_ALIVE = 3.0


class EngineClient:
    def __init__(self, key: ClusterKey) -> None:
        self._session = aiohttp.ClientSession(
            # The router's own limits bound the number of calls and their time.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            headers={"Authorization": f"Bearer {key.engine_token()}", "Content-Type": "application/json"},
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self, engine: Engine, path: str, body: Json | None, headers: Mapping[str, str]
    ) -> AsyncIterator[Whole | Stream]:
        """POST the body, or GET without one. Leaving early closes the connection, and vLLM then aborts the work."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        with _as_engine_failure():
            response = await self._session.request(
                method, engine.url + path, data=data, headers=headers, allow_redirects=False
            )
        async with response:
            with _as_engine_failure():
                reply = await _read(response)
            yield reply

    async def ask(self, engine: Engine, path: str, body: Json | None, headers: Mapping[str, str]) -> Whole:
        async with self.open(engine, path, body, headers) as reply:
            if isinstance(reply, Stream):
                raise EngineFailure("bad_answer")
            return reply


async def _read(response: aiohttp.ClientResponse) -> Whole | Stream:
    if response.status != 200:
        raise engine_error(response.status, await response.read())
    if response.content_type != "text/event-stream":
        return Whole.parse(await response.read())
    stream = Stream(response.content)
    await stream.open()
    return stream


@contextmanager
def _as_engine_failure() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise EngineFailure("unreachable") from None
    except (aiohttp.ClientError, OSError):
        raise EngineFailure("connection_lost") from None
    except ValueError:
        raise EngineFailure("bad_answer") from None
