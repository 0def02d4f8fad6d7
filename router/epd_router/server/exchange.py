"""One client's request and its answer, on the HTTP side."""

import asyncio
import secrets
import time
from collections.abc import Awaitable
from contextlib import suppress

from aiohttp import web

from epd_router.api.response_formats import JsonResponse
from epd_router.api.streams import EventStream
from epd_router.errors import RETRY_LATER, ApiError, EngineFailure
from epd_router.flowcontrol.memory_limiter import Reservation
from epd_router.server.admission import Admission
from epd_router.server.connections import connection_of
from epd_router.telemetry.request_stats import RequestStats

RETRY_AFTER = 1
LAST_WORD_TIMEOUT = 5.0
FITS_THE_SOCKET = 1 << 16
STALLED_AFTER = 1.0
"""A client that takes longer to send or read `_STEP` bytes gives way when the router is full, and only then."""
_STEP = 1 << 16
REQUEST_ID = "X-Request-Id"
_PASSED_ON = ("traceparent", "tracestate", "X-Session-ID", "X-Vllm-Priority")
_LONGEST_ID = 256


class Exchange:
    def __init__(
        self, request: web.Request, share: Reservation, admission: Admission, limit: int, stopping: asyncio.Event
    ) -> None:
        """`limit` is the largest body."""
        self.request, self.share = request, share
        self._limit, self._received, self._stopping = limit, 0, stopping
        self._admission, self._connection = admission, connection_of(request)
        self._deadline: asyncio.Timeout | None = None
        self._shed_for: tuple[int, str] | None = None
        self._awaited_since: float | None = None
        self._upload: bytearray | None = None
        self._stream: EventStream | None = None
        self.stats = RequestStats()
        self.response: web.StreamResponse | None = None
        self.status = 499
        """For metrics: 499 until the client has its answer, and the error's status for a stream that broke."""
        self._given_id = _usable_id(request.headers.get(REQUEST_ID))
        self.id = self._given_id or secrets.token_hex(16)

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None

    @property
    def is_stalled(self) -> bool:
        since = self._awaited_since or self.share.downloads_awaited_since
        return since is not None and time.monotonic() > since + STALLED_AFTER

    async def run(self, work: Awaitable[None], timeout: float) -> None:
        """Bound the request's time, let it be shed meanwhile, and give back all that it holds at the end."""
        try:
            async with asyncio.timeout(timeout) as self._deadline:
                await work
        except TimeoutError:
            self._raise_if_shed()
            raise
        finally:
            self._deadline = None  # it leads to the task, whose traceback would keep the body until a collection
            self.share.release()
            self._admission.in_flight.discard(self)
            if self._connection:
                self._connection.expose()
                self.status = self._connection.shed_with or self.status

    def admit(self) -> None:
        self._admission.admit(self)
        if self._connection:
            self._connection.protect()

    def shed(self, status: int, message: str) -> None:
        self._shed_for = status, message
        if self._upload:
            self._upload.clear()  # its room is taken at once, and the request ends some turns of the event loop later
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    def engine_headers(self, id_in_body: object = None) -> str:
        """vLLM prefers the header's id to the body's, and builds the answer's id from it."""
        self.id = self._given_id or _usable_id(id_in_body) or self.id
        given = self.request.headers
        lines = [f"{name}: {value}\r\n" for name in _PASSED_ON if (value := given.get(name)) and value.isprintable()]
        return "".join(lines) + ("" if id_in_body and not self._given_id else f"{REQUEST_ID}: {self.id}\r\n")

    def check_length(self) -> None:
        if (length := self.request.content_length or 0) > self._limit:
            raise self._too_large()
        if self.request.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
            raise ApiError.of(415, "The body must be sent without a Content-Encoding, as to vLLM")
        self.share.announce(length)

    async def body(self) -> bytearray:
        """Read the body and admit the request. Unlike `Request.read`, this never copies the whole at once."""
        body, content = bytearray(), self.request.content
        self._upload, self._awaited_since = body, time.monotonic()
        try:
            while not content.at_eof():
                body += self._counted(await content.readany())
        except web.RequestPayloadError:
            raise ApiError.of(400, "The body does not match its Transfer-Encoding or its length") from None
        finally:
            self._upload = self._awaited_since = None
        self._raise_if_shed()
        self.admit()
        return body

    async def send(self, status: int, body: bytes) -> None:
        """Answer with JSON. A large body is written here, or it would wait for a slow client outside the limits."""
        if len(body) <= FITS_THE_SOCKET:
            self._answer(status, body)
            return
        self.response = web.StreamResponse(status=status, headers=self._headers())
        self.response.content_type, self.response.content_length = "application/json", len(body)
        self._close_if_stopping(self.response)
        await self.response.prepare(self.request)
        await self._write(self.response, body)
        self.status = status

    async def deliver(self, reply: JsonResponse | EventStream) -> None:
        if isinstance(reply, JsonResponse):
            await self.send(200, reply.for_client())
            return
        headers = {**self._headers(), "Content-Type": "text/event-stream; charset=utf-8"}
        self.response = web.StreamResponse(headers={**headers, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._stream = reply
        self._close_if_stopping(self.response)
        await self.response.prepare(self.request)
        try:
            async for events in reply.events():
                await self._write(self.response, events)
        except EngineFailure as failure:
            self.stats.cut_by = failure.reason
            message = f"The engine stopped before the answer was complete ({failure.reason})"
            raise failure.answer or ApiError.of(502, message) from None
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

    def _counted(self, chunk: bytes) -> bytes:
        self._raise_if_shed()
        size = len(chunk)
        if (self._received + size) // _STEP > self._received // _STEP:
            self._awaited_since = time.monotonic()
        self._received += size
        if self._received > self._limit:
            raise self._too_large()
        self.share.take(size)
        return chunk

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        """Write in steps, to tell a slow client from one that reads nothing. Large data counts until it has gone."""
        if is_large := len(data) > FITS_THE_SOCKET:
            self.share.release()
            self.share.keep(2 * len(data))  # what the engine sent is still held too
        for start in range(0, len(data), _STEP):
            self._awaited_since = time.monotonic()
            await response.write(data[start : start + _STEP])
        self._awaited_since = None
        if is_large:
            self.share.release()

    def _raise_if_shed(self) -> None:
        if self._shed_for:
            raise ApiError.of(*self._shed_for) from None

    def _headers(self) -> dict[str, str]:
        return {**self.stats.headers(), REQUEST_ID: self.id}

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
