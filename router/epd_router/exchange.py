"""One client's request and its answer, on the HTTP side."""

import asyncio
from contextlib import suppress

from aiohttp import web

from epd_router.errors import RETRY_LATER, ApiError, EngineFailure
from epd_router.replies import Stream, Whole, error_events
from epd_router.trace import Trace

RETRY_AFTER = 1
LAST_WORD_TIMEOUT = 5.0
_PASSED_ON = ("X-Request-Id", "traceparent", "tracestate", "X-Session-ID", "X-Vllm-Priority")


class Exchange:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.trace = Trace()
        self.response: web.StreamResponse = web.Response(status=500)
        self.status = 499
        """For metrics: 499 until the client has its answer, and the error's status for a stream that broke."""

    @property
    def engine_headers(self) -> dict[str, str]:
        given = self._request.headers
        return {name: value for name in _PASSED_ON if (value := given.get(name)) and value.isprintable()}

    async def body(self, limit: int) -> bytes:
        """Unlike `Request.read`, this leaves no copy behind for as long as the answer streams."""
        chunks, size = [], 0
        if (self._request.content_length or 0) <= limit:
            try:
                async for chunk in self._request.content.iter_any():
                    size += len(chunk)
                    if size > limit:
                        break
                    chunks.append(chunk)
                else:
                    return b"".join(chunks)
            except web.RequestPayloadError:
                raise ApiError.of(400, "The body does not match its Content-Encoding or its length") from None
        raise ApiError.of(413, f"The body is larger than {limit} bytes (router.limits.maxBodySize)")

    async def deliver(self, reply: Whole | Stream) -> None:
        if isinstance(reply, Whole):
            self._answer(200, reply.for_client())
            return
        headers = {**self.trace.headers(), "Content-Type": "text/event-stream; charset=utf-8"}
        self.response = web.StreamResponse(headers={**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        await self.response.prepare(self._request)
        try:
            async for events in reply.events():
                await self.response.write(events)
        except EngineFailure as failure:
            raise ApiError.of(502, f"The engine stopped before the answer was complete ({failure.reason})") from None
        self.status = 200

    async def fail(self, error: ApiError) -> None:
        if not self.response.prepared:
            self._answer(error.status, error.body)
            if error.status in RETRY_LATER:
                self.response.headers["Retry-After"] = str(RETRY_AFTER)
            return
        self.status = error.status
        try:
            async with asyncio.timeout(LAST_WORD_TIMEOUT):
                with suppress(ConnectionError):
                    await self.response.write_eof(error_events(error))
        except TimeoutError:
            if transport := self._request.transport:
                transport.abort()

    def _answer(self, status: int, body: bytes) -> None:
        self.status = status
        self.response = web.Response(
            status=status, body=body, content_type="application/json", headers=self.trace.headers()
        )
