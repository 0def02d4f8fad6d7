"""This module has ASGI's types, and the error responses that the engines' middleware sends."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, NamedTuple

import msgspec

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class Error(NamedTuple):
    """This is an error in OpenAI's shape, as vLLM writes it."""

    status: int
    type: str
    message: str

    async def send_as_response(self, send: Send) -> None:
        body = self._body()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def send_as_last_event(self, send: Send) -> None:
        await send({"type": "http.response.body", "body": b"event: error\ndata: %b\n\n" % self._body()})

    def _body(self) -> bytes:
        error = {"message": self.message, "type": self.type, "param": None, "code": self.status}
        return msgspec.json.encode({"error": error})
