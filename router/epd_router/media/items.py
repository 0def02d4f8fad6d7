"""Gives each distinct item its bytes and an id that no client can choose."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import pybase64
from blake3 import blake3

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.router_config import Limits
from epd_router.api.parts import Modality, Part
from epd_router.api.request_json import LongStrings
from epd_router.errors import ApiError
from epd_router.media.download_limits import DownloadQuota, DownloadSlots, Reservation
from epd_router.media.fetch import MAX_URL_LENGTH, Fetcher
from epd_router.media.pixels import PixelCounter

# Above this, hashing or encoding would hold up other requests for longer than a thread takes to wake.
_THREAD_SIZE = 1 << 20
_MAX_HEADER_LENGTH = 1024
_ASCII_ESCAPE = re.compile(rb"\\u00([0-7][0-9a-fA-F])")
# Disks hold KV cache with wrong positions under the ids that videos had without this.
_VIDEO_ID_VERSION = 2


@dataclass(frozen=True)
class Item:
    id: str
    data_url: str
    is_frame_list: bool = False


class MediaLoader:
    def __init__(self, key: ClusterKey, fetcher: Fetcher, limits: Limits) -> None:
        self._key = key.derive("media identity")
        self._fetcher = fetcher
        self._limits = limits
        self._slots = DownloadSlots()

    async def load(
        self, parts: Sequence[Part], scope: object, strings: LongStrings, share: Reservation
    ) -> dict[Part, Item]:
        """`scope` is all else that the id covers: the options that change embeddings, and the tenant's salt."""
        if len(parts) > (most := self._limits.max_media_items):
            message = f"The request has {len(parts)} media items; the most is {most} (router.limits.maxMediaItems)"
            raise ApiError.of(400, message, "messages")
        allowance = DownloadQuota(self._limits.max_body_size, share)
        urls = Counter(part.url for part in parts if not _is_data(part.url, strings))
        with allowance.downloading():
            fetched = await self._slots.run(lambda url: self._download(url, urls[url], strings, allowance), urls)
        items, pixels = dict[Part, Item](), PixelCounter(self._limits, strings)
        for part in parts:
            item = items[part] = await self._item(part.modality, fetched.get(part.url, part.url), scope, strings)
            await pixels.add(part.modality, item.is_frame_list, item.data_url)
        return items

    async def _download(self, url: str, times: int, strings: LongStrings, allowance: DownloadQuota) -> str:
        try:
            url = msgspec.json.decode(strings.start_of(url, 6 * MAX_URL_LENGTH), type=str)
        except ValueError:
            url = ""  # too long or not text, which the fetcher says
        content = await self._fetcher.fetch(url, allowance)
        allowance.repeat(len(content) * (times - 1))
        encode = pybase64.b64encode
        encoded = await asyncio.to_thread(encode, content) if len(content) > _THREAD_SIZE else encode(content)
        # vLLM goes by the bytes of a download and not by its Content-Type, so the type is left out here too.
        return "data:application/octet-stream;base64," + strings.hold(encoded)

    async def _item(self, modality: Modality, url: str, scope: object, strings: LongStrings) -> Item:
        """Name an item. Entries on users' disks are found by this id, so it may change only to drop wrong ones."""
        header, comma, _ = strings.start_of(url, _MAX_HEADER_LENGTH).partition(b",")
        # An engine reads JSON's escapes, so one must not hide where the data starts or what its type is.
        unescaped = _ASCII_ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), header)
        if not comma or not header.endswith(b";base64") or b"," in unescaped:
            raise ApiError.of(400, "A data URL must have the form data:TYPE;base64,DATA", "messages")
        # Of all media types, only this one changes how vLLM reads the data: as a list of frames.
        written = unescaped if modality == "video" else header
        frames = written.lower().replace(b"\\/", b"/").startswith(b'"data:video/jpeg;')
        version = [_VIDEO_ID_VERSION] if modality == "video" else []
        pieces, skipped = strings.pieces([modality, frames, scope, *version], "sorted"), len(header)
        for piece in strings.pieces(url):
            pieces.append(memoryview(piece)[skipped:])
            skipped = max(0, skipped - len(piece))
        digest = blake3(key=self._key)
        for piece in pieces:
            if len(piece) > _THREAD_SIZE:
                await asyncio.to_thread(digest.update, piece)
            else:
                digest.update(piece)
        return Item(digest.hexdigest(), url, frames)


def _is_data(url: str, strings: LongStrings) -> bool:
    return strings.start_of(url, 6).lower() == b'"data:'
