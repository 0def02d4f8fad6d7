"""Gives each distinct item its bytes and an id that no client can choose."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import pybase64
from blake3 import blake3

from epd_connector.keys import ClusterKey
from epd_router.errors import ApiError
from epd_router.media.fetch import Allowance, Fetcher
from epd_router.media.parts import Modality, Part
from epd_router.settings import Limits
from epd_router.tasks import together

# Above this, hashing would hold up other requests for longer than a thread takes to wake.
_THREAD_SIZE = 1 << 20
_MAX_HEADER_LENGTH = 1024


@dataclass(frozen=True)
class Item:
    id: str
    data_url: msgspec.Raw
    """Already JSON, so that each call to an engine only copies it."""


class Identifier:
    def __init__(self, key: ClusterKey, fetcher: Fetcher, limits: Limits) -> None:
        self._key = key.derive("media identity")
        self._fetcher = fetcher
        self._limits = limits

    async def identify(self, parts: Sequence[Part], scope: object) -> dict[Part, Item]:
        """`scope` is all else that the id covers: the options that change embeddings, and the tenant's salt."""
        if len(parts) > (most := self._limits.max_media_items):
            message = f"The request has {len(parts)} media items; the most is {most} (router.limits.maxMediaItems)"
            raise ApiError.of(400, message, "messages")
        if not parts:
            return {}
        allowance = Allowance(self._limits.max_body_size)
        urls = list(dict.fromkeys(part.url for part in parts if part.url[:5].lower() != "data:"))
        fetched = dict(zip(urls, await together(self._download(url, allowance) for url in urls), strict=True))
        items = {}
        for part in parts:
            url = fetched.get(part.url, part.url) if fetched else part.url
            if len(url) > _THREAD_SIZE:
                items[part] = await asyncio.to_thread(self._item, part.modality, url, scope)
            else:
                items[part] = self._item(part.modality, url, scope)
        return items

    async def _download(self, url: str, allowance: Allowance) -> str:
        # vLLM goes by the bytes of a download and not by its Content-Type, so the type is left out here too.
        content = await self._fetcher.fetch(url, allowance)
        return "data:application/octet-stream;base64," + pybase64.b64encode_as_string(content)

    def _item(self, modality: Modality, url: str, scope: object) -> Item:
        text = msgspec.json.encode(url)
        header, comma, _ = text[:_MAX_HEADER_LENGTH].partition(b",")
        if not comma or not header.endswith(b";base64"):
            raise ApiError.of(400, "A data URL must have the form data:TYPE;base64,DATA", "messages")
        # Of all media types, only this one changes how vLLM reads the data: as a list of frames.
        frames = header.lower().startswith(b'"data:video/jpeg;')
        digest = blake3(msgspec.json.encode([modality, frames, scope], order="sorted"), key=self._key)
        digest.update(memoryview(text)[len(header) :])
        return Item(digest.hexdigest(), msgspec.Raw(text))
