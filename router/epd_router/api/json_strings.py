"""This finds the strings in a request's JSON without decoding it, a slice at a time so that other requests go on."""

import asyncio
import re
from dataclasses import dataclass, field

import msgspec

from epd_router.errors import ApiError

Span = tuple[int, int]
"""A span is where a string's text begins and ends, without its quotes."""

LONG = 4096
MAX_VALUES = 1 << 20
SLICE = 1 << 17
# In valid JSON a letter, a quote and a colon can only be the end of a key, so the quote after them opens a string.
_AFTER_A_KEY = re.compile(rb'[a-z]"\s{0,4}:\s{0,4}"\Z')
_ENDS_A_KEY = re.compile(rb'"\s*+:')
# The first half of a surrogate pair, an escape that is cut short, or both.
_UNFINISHED = re.compile(rb"(?:\\u[dD][89abAB]..)?(?:\\(?:u.{0,3})?)?\Z")
_LONGEST_ESCAPE = 12
_BACKSLASH = ord("\\")


def plain_strings(body: bytearray) -> list[Span]:
    """Find the long strings that follow a key and have no quote in them, such as base64, at the speed of memchr.

    A media item's id covers these as the client wrote them, so no release may change which strings they are.
    """
    spans, quote = list[Span](), 0
    while len(body) > 2 * LONG and (end := body.find(b'"', quote + LONG)) >= 0:
        start = body.rfind(b'"', quote, quote + LONG) + 1
        is_whole = end - start > LONG and body[end - 1] != _BACKSLASH
        if is_whole and start and _AFTER_A_KEY.search(body, max(0, start - 12), start):
            spans.append((start, end))
        quote = end
    return spans


@dataclass
class BodyScan:
    """This finds a body's other long strings, and counts its values and keys, between its plain strings."""

    long_strings: list[Span] = field(default_factory=list)
    """Keys are not among them, because their order and sameness matter."""
    values: int = 0
    keys: int = 0
    _quotes: int = 0
    _unpaused: int = 0

    async def read(self, body: bytearray, plain: list[Span]) -> None:
        start = 0
        for opening, closing in plain:
            await self._read_between(body, start, opening - 1)
            start = closing + 1
        await self._read_between(body, start, len(body))

    async def _read_between(self, body: bytearray, at: int, end: int) -> None:
        opening, is_inside = 0, False
        while at < end:
            text = _without_escaped_backslashes(body[at : min(at + SLICE, end)]).replace(b'\\"', b"__")
            if text.endswith(b"\\") and at + len(text) < end:
                text = text[:-1]
            runs = text.split(b'"')
            self._count(b"".join(runs[is_inside::2]), len(runs) - 1)
            for run in runs[:-1]:
                at += len(run) + 1
                if is_inside and at - 1 - opening > LONG and not _ENDS_A_KEY.match(body, at - 1):
                    self.long_strings.append((opening, at - 1))
                opening, is_inside = at, not is_inside
            at += len(runs[-1])
            self._unpaused += len(text)
            if self._unpaused >= SLICE:
                self._unpaused = 0
                await asyncio.sleep(0)

    def _count(self, structure: bytes, quotes: int) -> None:
        self.values += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        self.keys += structure.count(b":")
        self._quotes += quotes
        if max(self.values, self._quotes // 4) > MAX_VALUES:
            raise ApiError.of(413, f"The body has more than {MAX_VALUES} JSON values")


async def normalize(body: bytearray, span: Span) -> Span:
    """Rewrite a string in place as decoding and encoding it would, which never makes it longer. Raises ValueError.

    That is the form which a media item's id covers, for all strings but the plain ones.
    """
    at, end = span
    written = at
    while at < end:
        cut = end if end - at <= SLICE else _cut(body, at)
        text = msgspec.json.encode(msgspec.json.decode(b'"' + body[at:cut] + b'"'))[1:-1]
        body[written : written + len(text)] = text
        if at // SLICE != cut // SLICE:
            await asyncio.sleep(0)
        at, written = cut, written + len(text)
    return span[0], written


def _cut(body: bytearray, at: int) -> int:
    """Return an end for the slice that begins here, between two characters."""
    unfinished = _UNFINISHED.search(_without_escaped_backslashes(body[at : at + SLICE]), SLICE - _LONGEST_ESCAPE)
    assert unfinished
    cut = at + unfinished.start()
    return next((place for place in range(cut, cut - 4, -1) if body[place] & 0xC0 != 0x80), cut)


def _without_escaped_backslashes(text: bytearray) -> bytes:
    """Blank them, so that each backslash that is left begins an escape."""
    return bytes(text).replace(b"\\\\", b"__")
