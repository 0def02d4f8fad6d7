"""Tiny media that no cache has seen, as content parts."""

import base64
import io
import os
import struct
import wave
import zlib

from epd_router.api.parts import Part

_SIDE = 64
_SAMPLE_RATE = 16000


def image() -> Part:
    rows = b"".join(b"\0" + os.urandom(3 * _SIDE) for _ in range(_SIDE))
    header = struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0)  # 8 bits for each of red, green and blue
    chunks = _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(rows)) + _chunk(b"IEND", b"")
    return Part("image", _data_url("image/png", b"\x89PNG\r\n\x1a\n" + chunks), {}, {})


def sound() -> Part:
    """One second of noise."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(_SAMPLE_RATE)
        writer.writeframes(os.urandom(2 * _SAMPLE_RATE))
    return Part("audio", _data_url("audio/wav", file.getvalue()), {}, {})


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
