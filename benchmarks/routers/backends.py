"""`python -m benchmarks.routers.backends`: an encoder, a prefill and a decode engine with fixed replies."""

import asyncio
import functools
import json
from typing import Any

import httptools
import uvloop

from epd_connector.contracts.journal import CLOSING, JOURNAL_HEADER, Mark

PORT = 8000
HOSTS = {"encoder": "127.0.0.2", "prefill": "127.0.0.3", "decode": "127.0.0.4"}
TOKENS, TOKEN_EVERY = 40, 0.25
QUICK_TOKENS, QUICK_TOKEN_EVERY = 400, 0.005
"""For a request of the user `quick`."""

_PEER = {"host": "127.0.0.2", "control": 14579, "data": 14580}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "An answer. " * 20}, "finish_reason": "stop"}
_RESPONSE = {"id": "a", "object": "chat.completion", "model": "m", "choices": [_CHOICE], "usage": {"total_tokens": 99}}
_ITEM = {"modality": "image", "item_indices": [0], "metadata": {"image_grid_thw": [[1, 32, 32]]}}
_TICKET = {"lease": "l", "peers": [_PEER], "tokens": 99, "prompt": "p", "lease_timeout": 120}
_REPORT = {"epd_report": {"bytes": 1 << 20, "seconds": 0.001}}
_REPLIES = {
    "encoder": {"ec_transfer_params": {"uuid:a": _ITEM | {"epd": {"lease": "l", "peer": _PEER, "size": 1 << 20}}}},
    "prefill": {"kv_transfer_params": {"do_remote_prefill": True, "epd": _TICKET}},
    "decode": {"kv_transfer_params": _REPORT},
}
_EVENT = (
    b'data: {"id":"chatcmpl-%b","object":"chat.completion.chunk","created":1790000000,"model":"m","choices":[{'
    b'"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
) % (b"a" * 32)
_MARK = Mark(3_000_000_000, [[12345]]).encode()


def _whole(fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


_FOR_THE_ROUTER = {
    b"/v1/models": _whole({"data": [{"id": "m"}]}),
    b"/epd/loaded": _whole({"weights": "m", "keeps_journals": True, "max_requests": 1024, "kv_tokens": 1 << 20}),
    b"/epd/dry-run": _whole({"refused": False}),
}


class _Engine(asyncio.Protocol):
    """`GET /received` says how many calls it has had."""

    def __init__(self, reply: bytes, received: dict[str, int]) -> None:
        self._reply, self._received = reply, received
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._streams, self._is_quick, self._marks = b"", False, False, False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url, self._streams, self._is_quick, self._marks = url, False, False, False

    def on_header(self, name: bytes, _: bytes) -> None:
        self._marks |= name == JOURNAL_HEADER.encode()

    def on_body(self, data: bytes) -> None:
        self._streams |= len(data) < 4096 and b'"stream":true' in data
        self._is_quick |= len(data) < 4096 and b'"user":"quick"' in data

    def on_message_complete(self) -> None:
        self._received["calls"] += self._url.startswith(b"/v1/chat")
        if self._streams:
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
            self._transport.write(b"Transfer-Encoding: chunked\r\n\r\n")
            self._next_token(QUICK_TOKENS if self._is_quick else TOKENS)
        elif self._url == b"/received":
            self._transport.write(_whole(self._received))
        else:
            self._transport.write(_FOR_THE_ROUTER.get(self._url, self._reply))

    def _next_token(self, left: int) -> None:
        mark, event = (_MARK, _EVENT) if left else (CLOSING, b"data: [DONE]\n\n")
        event = mark + event if self._marks else event
        self._transport.write(b"%x\r\n%b\r\n%b" % (len(event), event, b"" if left else b"0\r\n\r\n"))
        if left:
            pause = QUICK_TOKEN_EVERY if self._is_quick else TOKEN_EVERY
            asyncio.get_running_loop().call_later(pause, self._next_token, left - 1)


async def _serve() -> None:
    for role, host in HOSTS.items():
        engine = functools.partial(_Engine, _whole(_RESPONSE | _REPLIES[role]), {"calls": 0})
        await asyncio.get_running_loop().create_server(engine, host, PORT, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve())
