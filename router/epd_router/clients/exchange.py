"""One client's request and its answer, on the HTTP side."""

import asyncio
import secrets
from contextlib import suppress

from aiohttp import web

from epd_router.budget import Share
from epd_router.errors import RETRY_LATER, ApiError, EngineFailure
from epd_router.replies.streams import Stream
from epd_router.replies.whole import Whole
from epd_router.telemetry.trace import Trace

RETRY_AFTER = 1
LAST_WORD_TIMEOUT = 5.0
REQUEST_ID = "X-Request-Id"
_PASSED_ON = ("traceparent", "tracestate", "X-Session-ID", "X-Vllm-Priority")
_LONGEST_ID = 256
_FITS_THE_SOCKET = 1 << 16


class Exchange:
    def __init__(self, request: web.Request, share: Share, limit: int, stopping: asyncio.Event) -> None:
        """`limit` is the largest body."""
        self.request, self.share = request, share
        self._limit, self._received, self._stopping = limit, 0, stopping
        self._stream: Stream | None = None
        self.trace = Trace()
        self.response: web.StreamResponse | None = None
        self.status = 499
        """For metrics: 499 until the client has its answer, and the error's status for a stream that broke."""
        self._given_id = _usable_id(request.headers.get(REQUEST_ID))
        self.id = self._given_id or secrets.token_hex(16)

    def engine_headers(self, id_in_body: object = None) -> str:
        """vLLM prefers the header's id to the body's, and builds the answer's id from it."""
        self.id = self._given_id or _usable_id(id_in_body) or self.id
        given = self.request.headers
        lines = [f"{name}: {value}\r\n" for name in _PASSED_ON if (value := given.get(name)) and value.isprintable()]
        return "".join(lines) + ("" if id_in_body and not self._given_id else f"{REQUEST_ID}: {self.id}\r\n")

    def check_length(self) -> None:
        if (length := self.request.content_length or 0) > self._limit:
            raise self._too_large()
        self.share.check(length)

    def count(self, size: int) -> None:
        self._received += size
        if self._received > self._limit:
            raise self._too_large()
        self.share.take(size)

    async def body(self) -> bytearray:
        """Unlike `Request.read`, this never copies the whole at once, and leaves nothing behind."""
        body, content = bytearray(), self.request.content
        try:
            while not content.at_eof():
                self.count(len(chunk := await content.readany()))
                body += chunk
        except web.RequestPayloadError:
            raise ApiError.of(400, "The body does not match its Content-Encoding or its length") from None
        return body

    async def deliver(self, reply: Whole | Stream) -> None:
        if isinstance(reply, Whole):
            response = self._answer(200, body := reply.for_client())
            if len(body) > _FITS_THE_SOCKET:  # or it would wait for a slow client outside the request's limits
                await response.prepare(self.request)
                await response.write_eof()
            return
        headers = {**self._headers(), "Content-Type": "text/event-stream; charset=utf-8"}
        self.response = web.StreamResponse(headers={**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._stream = reply
        self._close_if_stopping(self.response)
        await self.response.prepare(self.request)
        try:
            async for events in reply.events():
                await self.response.write(events)
        except EngineFailure as failure:
            self.trace.cut_by = failure.reason
            raise ApiError.of(502, f"The engine stopped before the answer was complete ({failure.reason})") from None
        self.status = 200

    async def fail(self, error: ApiError) -> None:
        if self.response is None or not self.response.prepared:
            response = self._answer(error.status, error.body)
            if error.status in RETRY_LATER:
                response.headers["Retry-After"] = str(RETRY_AFTER)
            if error.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
            return
        self.status = error.status
        if self._stream:
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(LAST_WORD_TIMEOUT):
                    await self.response.write_eof(self._stream.error_events(error))
                    return
        if transport := self.request.transport:
            transport.abort()

    def _headers(self) -> dict[str, str]:
        return {**self.trace.headers(), REQUEST_ID: self.id}

    def _answer(self, status: int, body: bytes) -> web.Response:
        self.status = status
        self.response = web.Response(status=status, body=body, content_type="application/json", headers=self._headers())
        self._close_if_stopping(self.response)
        return self.response

    def _close_if_stopping(self, response: web.StreamResponse) -> None:
        """Only while the head can still say so. A client that is not told may send its next request into the close."""
        if self._stopping.is_set():
            response.force_close()

    def _too_large(self) -> ApiError:
        return ApiError.of(413, f"The body is larger than {self._limit} bytes (router.limits.maxBodySize)")


def _usable_id(given: object) -> str | None:
    return given if isinstance(given, str) and 0 < len(given) <= _LONGEST_ID and given.isprintable() else None
