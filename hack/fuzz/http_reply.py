"""An engine's HTTP reply: whatever comes, in whatever pieces, is a response, a refusal or a failure of the engine."""

import asyncio
import json

from epd_router.api.request import Call
from epd_router.api.response_formats import CHOICES, END, RESPONSES
from epd_router.api.streams import EventStream
from epd_router.engine_client.client import _read
from epd_router.engine_client.connection import Connection
from epd_router.errors import ApiError, EngineFailure

JSON, EVENTS = b"application/json", b"text/event-stream"
_LOOP = asyncio.new_event_loop()


class Wire(asyncio.Transport):
    """A transport that hands a connection the given pieces, and then closes."""

    def __init__(self, connection):
        super().__init__()
        self._connection, self._closed, self._reading = connection, False, asyncio.Event()
        self._reading.set()
        connection.connection_made(self)

    async def play(self, pieces):
        for piece in pieces:
            await self._reading.wait()
            if self._closed:
                break
            self._connection.data_received(piece)
            await asyncio.sleep(0)
        self._closed = True
        self._connection.connection_lost(None)

    def writelines(self, pieces):
        """The request goes nowhere."""

    def is_closing(self):
        return self._closed

    def abort(self):
        self._closed = True
        self._reading.set()

    def pause_reading(self):
        self._reading.clear()

    def resume_reading(self):
        self._reading.set()


def reply(body, content_type=JSON, status=200):
    return b"HTTP/1.1 %d X\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        content_type,
        len(body),
        body,
    )


async def relayed(pieces, response_format=CHOICES):
    """What a client would be sent for a reply in these pieces. Raises ApiError or EngineFailure."""
    connection = Connection()
    playing = asyncio.create_task(Wire(connection).play(pieces))
    try:
        await connection.send([])
        response = await _read(connection, Call("/", response_format=response_format, journal=b""))
        if not isinstance(response, EventStream):
            return response.for_client()
        runs = [events async for events in response.events()]
        assert all(events.endswith(END) for events in runs), "an error event could not follow"
        return b"".join(runs)
    finally:
        connection.close()
        await playing


def run(data: bytes) -> None:
    """The first byte chooses the API and whether the rest is a whole reply or a body, the second the pieces' size."""
    if len(data) < 2:
        return
    rest = data[2:]
    sent = (rest, reply(rest), reply(rest, EVENTS), reply(rest, status=400))[data[0] >> 1 & 3]
    size = max(data[1] or len(sent), len(sent) // 16, 1)
    pieces = [sent[start : start + size] for start in range(0, len(sent), size)]
    try:
        _LOOP.run_until_complete(relayed(pieces, RESPONSES if data[0] & 1 else CHOICES))
    except (ApiError, EngineFailure) as error:
        if refusal := error if isinstance(error, ApiError) else error.error:
            assert 400 <= refusal.status < 600, "a client would not take this for an error"
            assert isinstance(json.loads(refusal.body), dict)


_ANSWER = b'{"choices":[{"finish_reason":"stop"}],"usage":{"output_tokens":1},"kv_transfer_params":{"a":[1]}}'
_ERROR = b'{"error":{"message":"no","code":400}}'
_CHAT = (
    b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n: ping\n\n'
    b'data: {"choices":[{"delta":{"content":"a"},"finish_reason":null}]}\n\ndata: %b\n\ndata: [DONE]\n\n' % _ANSWER
)
_RESPONSE = (
    b'event: response.created\ndata: {"type":"response.created"}\n\n'
    b'event: response.completed\ndata: {"type":"response.completed","response":%b}\n\n' % _ANSWER
)
_CHUNKED = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
SEEDS = [
    b"\0\0" + reply(_ANSWER),
    b"\0\7" + reply(_ERROR, status=503),
    b"\0\40" + _CHUNKED % (EVENTS, len(_CHAT), _CHAT),
    b"\2\0" + _ANSWER,
    b"\3\0" + _ANSWER,
    b"\4\11" + _CHAT,
    b"\4\0data: " + _ERROR + END,
    b"\5\11" + _RESPONSE,
    b"\6\0" + _ERROR,
]
