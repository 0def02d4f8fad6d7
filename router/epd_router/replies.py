"""An engine's answer, whole or as a stream of events, cleaned of what only engines should see."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
from msgspec import Raw, Struct

from epd_router.chat import EC_PARAMS, KV_PARAMS, TRANSFER_FIELDS
from epd_router.errors import ApiError, EngineFailure, engine_error

DONE = b"data: [DONE]\n\n"
MAX_EVENT_SIZE = 64 << 20
_END = b"\n\n"
_DATA = b"data:"
_NULL = Raw(b"null")
# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_NEEDS_A_LOOK = re.compile(rb'"(?:finish_reason": ?"abort"|(?:kv|ec)_transfer_params": ?\{)')


class _Delta(Struct):
    role: str | None = None
    content: str | None = None


class _Choice(Struct):
    finish_reason: str | None = None
    delta: _Delta | None = None

    @property
    def only_names_the_role(self) -> bool:
        return bool(self.delta and self.delta.role and not self.delta.content and not self.finish_reason)


class _Error(Struct):
    code: int = 500


class _Chunk(Struct):
    choices: list[_Choice] = []
    error: _Error | None = None


def _check(choices: list[_Choice]) -> None:
    # A draining or sleeping engine aborts requests, and still answers 200.
    if any(choice.finish_reason == "abort" for choice in choices):
        raise EngineFailure("aborted")


def _scrubbed(fields: dict[str, Raw]) -> bytes:
    return msgspec.json.encode({name: _NULL if name in TRANSFER_FIELDS else raw for name, raw in fields.items()})


@dataclass(frozen=True)
class Whole:
    """An answer that was not streamed."""

    fields: dict[str, Raw]
    ec_params: dict[str, Any]
    kv_params: dict[str, Any]

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        _check(msgspec.json.decode(fields.get("choices", b"[]"), type=list[_Choice]))
        ec, kv = (msgspec.json.decode(fields.get(name, _NULL), type=dict | None) for name in (EC_PARAMS, KV_PARAMS))
        return cls(fields, ec or {}, kv or {})

    def for_client(self) -> bytes:
        return _scrubbed(self.fields)


class Stream:
    """Server-sent events, passed on in runs of whole events so that an error can always follow cleanly."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content
        self._partial = bytearray()
        self._opening = b""

    async def open(self) -> None:
        """Wait for the first token. vLLM sends 200 and the role even for a request that then fails at once."""
        begun = False
        while not begun:
            events = await self._read()
            for event in events.split(_END):
                if event.startswith(_DATA) and not begun:
                    begun = _begins_the_answer(event.removeprefix(_DATA).strip())
            self._opening += events
            if len(self._opening) > MAX_EVENT_SIZE:
                raise EngineFailure("bad_answer")

    async def events(self) -> AsyncIterator[bytes]:
        """Raises EngineFailure unless the stream runs to its proper end."""
        events, self._opening = self._opening, b""
        while True:
            if _NEEDS_A_LOOK.search(events):
                for event in events.split(_END)[:-1]:
                    yield _inspected(event) + _END
            else:
                yield events
            if events == DONE or events.endswith(b"\n" + DONE):
                return
            events = await self._read()

    async def _read(self) -> bytes:
        while len(self._partial) <= MAX_EVENT_SIZE:
            try:
                data = await self._content.readany()
            except (aiohttp.ClientError, OSError):
                data = b""
            if not data:
                raise EngineFailure("connection_lost")
            if not self._partial and data.endswith(_END):
                return data
            searched = max(0, len(self._partial) - 1)
            self._partial += data
            if (end := self._partial.rfind(_END, searched)) >= 0:
                events = bytes(self._partial[: end + len(_END)])
                del self._partial[: len(events)]
                return events
        raise EngineFailure("bad_answer")


def error_events(error: ApiError) -> bytes:
    return b"data: " + error.body + _END + DONE


def _begins_the_answer(data: bytes) -> bool:
    if data == b"[DONE]":
        raise EngineFailure("bad_answer")
    chunk = msgspec.json.decode(data, type=_Chunk)
    if chunk.error:
        raise engine_error(chunk.error.code if 400 <= chunk.error.code < 600 else 500, data)
    _check(chunk.choices)
    return not all(choice.only_names_the_role for choice in chunk.choices)


def _inspected(event: bytes) -> bytes:
    if not _NEEDS_A_LOOK.search(event):
        return event
    try:
        return b"data: " + Whole.parse(event.removeprefix(_DATA)).for_client()
    except ValueError:
        raise EngineFailure("bad_answer") from None
