"""Transcriptions and translations: a form with a sound file, which goes whole to one engine.

The form is read and written anew, so an engine cannot find a field in it that the router did not.
"""

import re
import secrets
from collections.abc import Callable

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from epd_router.engines.client import Call
from epd_router.errors import ApiError
from epd_router.prompts.base import Prompt, without_transfer_fields
from epd_router.request_json import Json, Piece, Strings

MAX_FIELDS = 256
MAX_OPTIONS_SIZE = 1 << 16
_NAME = re.compile(r"[\w.\[\]-]{1,128}", re.ASCII)
_UNSAFE = re.compile(r"[^\w .;=/+-]", re.ASCII)


class Form(Prompt):
    def __init__(self, path: str) -> None:
        super().__init__(path, {}, Strings())
        self._boundary = secrets.token_hex(16)
        self._pieces: list[Piece] = []

    @property
    def indivisible(self) -> bool:
        return True

    def call(self, body: Json) -> Call:
        pieces = [*self._pieces, f"--{self._boundary}--\r\n".encode()]
        return Call(self.path, pieces, content_type=f"multipart/form-data; boundary={self._boundary}")

    def forget(self) -> None:
        self._pieces.clear()

    async def read(self, request: web.Request, count: Callable[[int], None]) -> None:
        """`count` is told of the bytes as they arrive, and raises if they are too many."""
        if request.content_type != "multipart/form-data":
            raise ApiError.of(400, "The body must be multipart/form-data, with the sound in the field file", "file")
        try:
            reader = await request.multipart()
            for _ in range(MAX_FIELDS):
                if (field := await reader.next()) is None:
                    return
                if not isinstance(field, BodyPartReader) or not _NAME.fullmatch(field.name or ""):
                    raise ValueError
                content = bytearray()
                while chunk := await field.read_chunk(1 << 18):
                    count(len(chunk))
                    content += chunk
                self._add(field, _without_transfer_options(content) if field.name == "vllm_xargs" else content)
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
            raise ApiError.of(400, "The form is malformed") from None
        raise ApiError.of(400, f"The form has {MAX_FIELDS} fields or more")

    def _add(self, field: BodyPartReader, content: bytes | bytearray) -> None:
        if field.name == "model":
            self.fields["model"] = content[:MAX_OPTIONS_SIZE].decode(errors="replace")
        head = f'--{self._boundary}\r\nContent-Disposition: form-data; name="{field.name}"'
        if field.filename is not None:
            head += f'; filename="{_UNSAFE.sub("_", field.filename)}"'
            head += f"\r\nContent-Type: {_UNSAFE.sub('_', field.headers.get('Content-Type', 'audio/wav'))}"
        self._pieces += f"{head}\r\n\r\n".encode(), memoryview(content), b"\r\n"


def _without_transfer_options(text: bytearray) -> bytes:
    try:
        options = msgspec.json.decode(text[:MAX_OPTIONS_SIZE], type=dict)
    except (ValueError, RecursionError):
        raise ApiError.of(400, "vllm_xargs must be a short JSON object", "vllm_xargs") from None
    return msgspec.json.encode(without_transfer_fields(options))
