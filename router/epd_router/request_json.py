"""A request's JSON, with its long strings set aside. They are never decoded or copied, and go out as they came in."""

import asyncio
import codecs
import re
import secrets
from typing import Any, Literal

import msgspec

from epd_router.errors import ApiError

Json = dict[str, Any]
Piece = bytes | memoryview

LONG = 4096
MAX_DEPTH = 128
MAX_VALUES = 1 << 20
_SMALL = 1 << 16
_VALUE_SIZE = 64
_SLICE = 1 << 21
# In valid JSON a letter, a quote and a colon can only be the end of a key, so the quote after them opens a string.
_AFTER_A_KEY = re.compile(rb'[a-z]"\s{0,4}:\s{0,4}"\Z')
_BACKSLASH = ord("\\")


class Strings:
    def __init__(self) -> None:
        self._mark = ""
        self._held: list[Piece] = []
        self.decoded_size = 0
        """About how much memory a large body takes beside its own bytes."""

    def hold(self, escaped: Piece) -> str:
        """A stand-in for text that is fit to stand between quotes. It may become part of any string."""
        self._mark = self._mark or secrets.token_hex(12)
        self._held.append(escaped)
        return f"{self._mark}{len(self._held) - 1}{self._mark}"

    def pieces(self, value: object, order: Literal["sorted"] | None = None) -> list[Piece]:
        """The value's JSON, with what was set aside back in place."""
        encoded = msgspec.json.encode(value, order=order)
        if not self._mark:
            return [encoded]
        split = enumerate(encoded.split(self._mark.encode()))
        return [self._held[int(piece)] if index % 2 else piece for index, piece in split]

    def start_of(self, text: str, size: int) -> bytes:
        """The first bytes of a string's JSON, with its opening quote."""
        return b"".join(piece[:size] for piece in self.pieces(text))[:size]

    def clear(self) -> None:
        self._held.clear()

    async def parse(self, body: bytearray) -> Json:
        """An engine checks what is set aside. The rest has bounds, because decoding it holds up every request."""
        rest = self._without_long_strings(body) if len(body) > 2 * LONG else body
        if rest.startswith(codecs.BOM_UTF8):
            rest = rest[len(codecs.BOM_UTF8) :]
        if len(rest) > _SMALL:
            self.decoded_size = 2 * len(rest) + _VALUE_SIZE * await _count_values(rest)
        try:
            fields: Json = msgspec.json.decode(rest, type=dict)
        except ValueError as error:
            why = (
                str(error).partition(" (byte")[0].replace("was truncated", "is cut short, or has half a surrogate pair")
            )
            raise ApiError.of(400, f"The body must be a JSON object: {why}") from None
        except RecursionError:
            raise _too_deep() from None
        if len(rest) > _SLICE or rest.count(b"[") + rest.count(b"{") > MAX_DEPTH:
            await _check_depth(fields)
        return fields

    def _without_long_strings(self, body: bytearray) -> bytes | bytearray:
        view, rest, copied, quote = memoryview(body), list[Piece](), 0, 0
        while (end := body.find(b'"', quote + LONG)) >= 0:
            start = body.rfind(b'"', quote, quote + LONG) + 1
            is_whole = end - start > LONG and body[end - 1] != _BACKSLASH
            if is_whole and start and _AFTER_A_KEY.search(body, max(0, start - 12), start):
                rest += view[copied:start], self.hold(view[start:end]).encode()
                copied = end
            quote = end
        return b"".join([*rest, view[copied:]]) if rest else body


async def _count_values(text: bytes | bytearray) -> int:
    values = 0
    for start in range(0, len(text), _SLICE):
        values += sum(text.count(sign, start, start + _SLICE) for sign in (b",", b"[", b"{"))
        if values > MAX_VALUES:
            raise ApiError.of(413, f"The body has more than {MAX_VALUES} JSON values")
        await asyncio.sleep(0)
    return values


async def _check_depth(fields: Json) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [value for values in inner for value in values if isinstance(value, dict | list)]):
            return
        if len(level) > LONG:
            await asyncio.sleep(0)
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError.of(400, f"The body is nested more than {MAX_DEPTH} deep")
