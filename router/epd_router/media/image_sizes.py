"""This reads the size of an ordinary PNG, JPEG, GIF or WebP image from its first bytes, and inflates nothing.

The size must never be smaller than the one that Pillow decodes in an engine. Pillow forgives much, such as a second
header or junk between segments, so a file that strays from the usual form gets no size here.
"""

import re
import struct
from collections.abc import Callable
from contextlib import suppress

import pybase64

# How much of a URL is decoded at each try. A phone can put a depth map of megabytes before a photo's size.
_WINDOWS = (1 << 13, 1 << 17, 1 << 20, 1 << 22)
_STEPS = range(512)
# What JSON encoders commonly escape in base64.
_ESCAPES = {b"\\/": b"/", b"\\u002B": b"+", b"\\u002b": b"+", b"\\u003D": b"=", b"\\u003d": b"="}

_SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)
_IM_LINE = rb"(?:[A-Za-z][^:\n]{0,99}:[^\n]{0,99}\n\r?)"
# These formats have no signature at the start, so Pillow may take a file of any of the four for one of them.
_OTHER_FORMAT = re.compile(
    rb".{4}ftyp"  # AVIF
    rb"|.{4}[\x11\x12]\xaf.{8}[\0\3]\0"  # FLI
    rb"|.{4}\0\0\0[\1\2]"  # GBR
    rb"|%b{5}|%b+(?:\r\r|[A-Za-z ()*,]{3,}:)"  # IM
    rb"|.{2048}PCD_"
    rb"|.{16}(?:\x3f\x80\0\0|\0\0\x80\x3f)" % (_IM_LINE, _IM_LINE),  # SPIDER
    re.DOTALL,
)
_OTHER_FORMAT_SIZE = 2052

# Pillow reads on past the pixels if it does not know the bit depth and color type.
_PNG_HEADER = re.compile(rb"\0\0\0\rIHDR.{8}(?:[\1\2\4\x08][\0\3]|[\x08\x10][\0\2\4\6])", re.DOTALL)
_JPEG_FRAMES = {0xC0, 0xC1, 0xC2}
_JPEG_SKIPPED = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}


def scan(start_of: Callable[[int], bytes], is_video_file: bool = False) -> int | None:
    """Return the pixels of the image after a text's first comma, or None if only Pillow can tell.

    `start_of` returns as many bytes of the text's JSON as it is asked for. A video file that is no animation has 0.
    """
    for window in _WINDOWS:
        _, text, *rest = (start := start_of(window)).split(b",", 2)
        is_whole = bool(rest) or len(start) < window
        try:
            content = _decode(text)
        except ValueError:
            return None
        if is_whole or len(content) >= _OTHER_FORMAT_SIZE:
            if not (signature := _SIGNATURE.match(content)):
                return 0 if is_video_file else None
            with suppress(IndexError, struct.error):  # the header goes on
                return None if _OTHER_FORMAT.match(content) else _READERS[signature[0][0]](content) or None
        if is_whole:
            break
    return None


def _decode(text: bytes) -> bytes:
    """Decode the base64 at the start of a JSON string, which may be cut anywhere."""
    if b"\\" in text:
        for escape, sign in _ESCAPES.items():
            text = text.replace(escape, sign)
        if (cut := text.find(b"\\", -5)) >= 0:
            text = text[:cut]
    text = text.removesuffix(b'"')
    return pybase64.b64decode(text[: len(text) // 4 * 4], validate=True)


def _png(content: bytes) -> int | None:
    if not _PNG_HEADER.match(content, 8):
        return None
    at = 33
    for _ in _STEPS:
        size, name = struct.unpack_from(">I4s", content, at)
        if name == b"IDAT":
            return int.from_bytes(content[16:20], "big") * int.from_bytes(content[20:24], "big")
        if name == b"IHDR":
            break
        at += 12 + size
    return None


def _jpeg(content: bytes) -> int | None:
    at, pixels = 2, None
    for _ in _STEPS:
        start, marker, size = struct.unpack_from(">BBH", content, at)
        if start != 0xFF or size < 2:
            break
        if marker == 0xDA:  # the pixels follow
            return pixels
        if marker in _JPEG_FRAMES and pixels is None:
            height, width = struct.unpack_from(">HH", content, at + 5)
            pixels = width * height
        elif marker not in _JPEG_SKIPPED:
            break
        at += 2 + size
    return None


def _gif(content: bytes) -> int | None:
    """Return the pixels of the screen, which Pillow widens to hold the first frame."""
    width, height, flags = struct.unpack_from("<HHB", content, 6)
    at, in_extension = 13 + (6 << (flags & 7) if flags & 0x80 else 0), False
    for _ in _STEPS:
        if in_extension:
            in_extension = content[at] > 0
            at += 1 + content[at]
        elif content[at] == ord(","):
            left, top, frame_width, frame_height = struct.unpack_from("<4H", content, at + 1)
            return int(max(width, left + frame_width) * max(height, top + frame_height))
        elif content[at] == ord("!") and (size := content[at + 2]):
            # Pillow reads past the end of an extension that lacks a block which it expects.
            if content.startswith(b"NETSCAPE2.0", at + 3) and not content[at + 3 + size]:
                break
            at, in_extension = at + 2, True
        else:
            break
    return None


def _webp(content: bytes) -> int | None:
    """Return the pixels of the canvas, as libwebp refuses a frame that is larger."""
    kind, header = struct.unpack_from("8s4x10s", content, 8)
    if kind == b"WEBPVP8X":
        return (int.from_bytes(header[4:7], "little") + 1) * (int.from_bytes(header[7:], "little") + 1)
    if kind == b"WEBPVP8L":
        bits = int.from_bytes(header[1:5], "little")
        return ((bits & 0x3FFF) + 1) * ((bits >> 14 & 0x3FFF) + 1)
    if kind == b"WEBPVP8 ":
        bits = int.from_bytes(header[6:], "little")
        return (bits & 0x3FFF) * (bits >> 16 & 0x3FFF)
    return None


_READERS = {0x89: _png, 0xFF: _jpeg, ord("G"): _gif, ord("R"): _webp}
"""A signature's first byte tells the format."""
