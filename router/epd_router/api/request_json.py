"""This decodes a request's JSON except for its long strings, which stay in the body and are sent on from there.

Each long string is replaced by a short placeholder before the body is decoded. What goes to an engine is encoded with
the placeholders and split at them, and the socket gets the pieces with the long strings in between, uncopied.
"""

import asyncio
import codecs
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from epd_router.api.json_strings import SLICE, BodyScan, Span, normalize, plain_strings
from epd_router.errors import ApiError

Json = dict[str, Any]
Piece = bytes | memoryview

MAX_DEPTH = 128
_VALUE_SIZE = 80
_KEY_SIZE = 160
_COPIES = 3
"""What is not set aside is copied, decoded, and encoded for an engine."""
_WIDEST_CHARACTER = 4
"""One emoji makes Python take as many bytes for every character of its string."""
_SLIGHT = 1 << 10
"""So few bytes have no long string among them, and decode to little."""
_NEGLIGIBLE = 1 << 14
_WIDE_LEVEL = 4096
_OBJECT = msgspec.json.Decoder(Json)


class LongStrings:
    """This holds one request's long strings, each under a placeholder with a random mark that no client can guess."""

    def __init__(self) -> None:
        self._mark = ""
        self._held: list[Piece] = []

    def hold(self, escaped: Piece) -> str:
        """Return a placeholder for text that is fit to stand between quotes. It may become part of any string."""
        self._mark = self._mark or os.urandom(12).hex()
        self._held.append(escaped)
        return f"{self._mark}{len(self._held) - 1}{self._mark}"

    def pieces(self, value: object, order: Literal["sorted"] | None = None) -> list[Piece]:
        """Return the value's JSON, with the long strings in place of their placeholders."""
        encoded = msgspec.json.encode(value, order=order)
        if not self._mark:
            return [encoded]
        pieces: list[Any] = encoded.split(self._mark.encode())
        for index in range(1, len(pieces), 2):
            pieces[index] = self._held[int(pieces[index])]
        return pieces

    def keep_only(self, value: object) -> int:
        """Copy the value's long strings out of the body, and blank the others. Return about what memory it takes."""
        encoded = msgspec.json.encode(value)
        kept = set(map(int, encoded.split(self._mark.encode())[1::2])) if self._mark else set()
        self._held = [bytes(piece) if index in kept else b"" for index, piece in enumerate(self._held)]
        values = encoded.count(b",") + encoded.count(b"[") + encoded.count(b"{")
        decoded = _WIDEST_CHARACTER * len(encoded) + _VALUE_SIZE * values + _KEY_SIZE * encoded.count(b'":')
        return decoded + sum(map(len, self._held))

    def clear(self) -> None:
        self._held.clear()

    async def parse(self, body: bytearray, take: Callable[[int], None]) -> Json:
        """Decode all but the long strings, of which an engine checks the plain ones. This overwrites the body.

        `take` is told beforehand how much memory that needs beside the body, and raises if there is no room.
        """
        plain = plain_strings(body)
        size = len(body) - sum(end - start for start, end in plain)
        try:
            if size <= _SLIGHT:
                rest = self._without(body, {span: span for span in plain})
            else:
                rest = await self._scanned(body, plain, take)
            fields = _OBJECT.decode(rest)
        except ValueError as error:
            why = (
                str(error).partition(" (byte")[0].replace("was truncated", "is cut short, or has half a surrogate pair")
            )
            raise ApiError.of(400, f"The body must be a JSON object: {why}") from None
        except RecursionError:
            raise _too_deep() from None
        if len(rest) > SLICE or rest.count(b"[") + rest.count(b"{") > MAX_DEPTH:
            await _check_depth(fields)
        return fields

    async def _scanned(self, body: bytearray, plain: list[Span], take: Callable[[int], None]) -> bytes:
        """Return the body without any of its long strings, once there is room to decode that."""
        await (scan := BodyScan()).read(body, plain)
        size = len(body) - sum(end - start for start, end in plain + scan.long_strings)
        if (needed := _COPIES * size + _VALUE_SIZE * scan.values + _KEY_SIZE * scan.keys) > _NEGLIGIBLE:
            take(needed)
        kept = {span: span for span in plain} | {span: await normalize(body, span) for span in scan.long_strings}
        rest = self._without(body, kept)
        if needed > _NEGLIGIBLE and (not rest.isascii() or b"\\u" in rest):
            take((_WIDEST_CHARACTER - 1) * size)
        return rest

    def _without(self, body: bytearray, kept: dict[Span, Span]) -> bytes:
        """Return the body with a placeholder for each of these strings, whose text is at the span that it maps to."""
        view, rest = memoryview(body), list[Piece]()
        copied = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
        for (start, end), (first, last) in sorted(kept.items()):
            rest += view[copied:start], self.hold(view[first:last]).encode()
            copied = end
        return b"".join([*rest, view[copied:]])


def start_of(pieces: Sequence[Piece], size: int) -> bytes:
    """Return the first bytes of these pieces, joined."""
    return b"".join([piece[:size] for piece in pieces])[:size]


async def _check_depth(fields: Json) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [value for values in inner for value in values if isinstance(value, dict | list)]):
            return
        if len(level) > _WIDE_LEVEL:
            await asyncio.sleep(0)
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError.of(400, f"The body is nested more than {MAX_DEPTH} deep")
