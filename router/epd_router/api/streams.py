"""This passes on server-sent events in runs of whole events, so that an error can always follow cleanly."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from epd_router.api.response_formats import END, JsonResponse, ResponseFormat
from epd_router.errors import ApiError, EngineFailure

MAX_EVENT_SIZE = 64 << 20
_DATA = b"data:"


class EventStream:
    """This is an engine's streamed response. It comes from `read`, which returns no bytes at the end."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], response_format: ResponseFormat) -> None:
        self._read_some, self._format = read, response_format
        self._partial = bytearray()
        self._opening = b""
        self.sent = 0
        """How many events the client has been given."""
        self.on_response: Callable[[JsonResponse], None] = lambda _: None
        """This is told what an event says of the whole response, before the client gets it."""

    async def open(self) -> None:
        """Wait for the first token."""
        begun = False
        while not begun:
            try:
                events = await self._read()
            except EngineFailure as failure:
                is_cut = failure.reason == "connection_lost"
                raise EngineFailure(self._format.reason_if_cut if is_cut else failure.reason) from None
            for event in events.split(END):
                _, has_data, data = _split(event)
                begun = begun or bool(has_data and self._format.begins(data.strip()))
            self._opening += events
            if len(self._opening) > MAX_EVENT_SIZE:
                raise EngineFailure("bad_answer")

    async def events(self) -> AsyncIterator[bytes]:
        """Yield the events for the client, and raise EngineFailure unless the stream runs to its proper end."""
        events, self._opening = self._opening, b""
        response_format = self._format
        while True:
            if response_format.special_events.search(events):
                for event in events.split(END)[:-1]:
                    yield self._inspected(event) + END
                    self.sent += 1
            else:
                yield events
                self.sent += events.count(END)
            if response_format.ends(events):
                break
            events = await self._read()
        with suppress(EngineFailure):
            await self._read_some()  # the end of the body, after which the connection can be used again

    def error_events(self, error: ApiError) -> bytes:
        return self._format.error_events(error, self.sent)

    async def _read(self) -> bytes:
        """Return one or more whole events."""
        while len(self._partial) <= MAX_EVENT_SIZE:
            if not (data := await self._read_some()):
                raise EngineFailure("connection_lost")
            if not self._partial and data.endswith(END):
                return data
            searched = max(0, len(self._partial) - 1)
            self._partial += data
            if (end := self._partial.rfind(END, searched)) >= 0:
                events = bytes(self._partial[: end + len(END)])
                del self._partial[: len(events)]
                return events
        raise EngineFailure("bad_answer")

    def _inspected(self, event: bytes) -> bytes:
        if not self._format.special_events.search(event):
            return event
        name, _, data = _split(event)
        try:
            return name + b"data: " + self._format.inspect(data.strip(), self.on_response)
        except ValueError:
            raise EngineFailure("bad_answer") from None


def _split(event: bytes) -> tuple[bytes, bytes, bytes]:
    """Return what precedes an event's `data:`, that word, and the data. A comment, such as a keep-alive, has none."""
    return event.partition(_DATA) if event.startswith((_DATA, b"event:")) else (event, b"", b"")
