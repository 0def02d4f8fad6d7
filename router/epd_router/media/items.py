"""This gives each media item its bytes, and an id that no client can choose."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence

import msgspec
import pybase64
from blake3 import blake3

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.router_config import Limits
from epd_router.api.parts import Modality, Part
from epd_router.api.request_json import LongStrings, Piece, start_of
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


class Item(msgspec.Struct, frozen=True):
    """An item is one image, video or audio clip as a data URL, which may have placeholders for long strings."""

    id: str
    data_url: str
    size: int = 1
    """The pixels of an image, or else the bytes."""


class MediaLoader:
    """This turns a request's media parts into items, within the limits on their number, bytes and pixels."""

    def __init__(self, key: ClusterKey, fetcher: Fetcher, limits: Limits) -> None:
        self._key = key.derive("media identity")
        self._fetcher = fetcher
        self._limits = limits
        self._slots = DownloadSlots()

    async def load(
        self, parts: Sequence[Part], scope: object, strings: LongStrings, reservation: Reservation
    ) -> dict[Part, Item]:
        """Return each part's item. `scope` is what an id covers beside the bytes."""
        if len(parts) > (most := self._limits.max_media_items):
            message = f"The request has {len(parts)} media items; the most is {most} (router.limits.maxMediaItems)"
            raise ApiError.of(400, message, "messages")
        urls = {part.url: strings.pieces(part.url) for part in parts}
        remote = [part.url for part in parts if start_of(urls[part.url], 6).lower() != b'"data:']
        fetched: dict[str, str] = {}
        if remote:
            uses, quota = Counter(remote), DownloadQuota(self._limits.max_body_size, reservation)
            with quota.downloading():
                fetched = await self._slots.run(lambda url: self._download(urls[url], uses[url], strings, quota), uses)
            urls |= {url: strings.pieces(data_url) for url, data_url in fetched.items()}
        items, pixels = {}, PixelCounter(self._limits)
        for part in parts:
            data, is_frame_list = _read_data_url(part.modality, urls[part.url])
            # Entries on users' disks are found by the id, so what it covers may change only to drop wrong ones.
            version = [_VIDEO_ID_VERSION] if part.modality == "video" else []
            context = strings.pieces([part.modality, is_frame_list, scope, *version], "sorted")
            item_id = await self._hash(context + data)
            area = await pixels.add(part.modality, is_frame_list, urls[part.url])
            size = area if area and part.modality == "image" else sum(map(len, data))
            items[part] = Item(item_id, fetched.get(part.url, part.url), size)
        return items

    async def _download(self, written: Sequence[Piece], times: int, strings: LongStrings, quota: DownloadQuota) -> str:
        """Return a data URL with the content of a URL that the request names so many times."""
        try:
            url = msgspec.json.decode(start_of(written, 6 * MAX_URL_LENGTH), type=str)
        except ValueError:
            url = ""  # too long or not text, which the fetcher says
        content = await self._fetcher.fetch(url, quota)
        quota.repeat(len(content) * (times - 1))
        encode = pybase64.b64encode
        encoded = await asyncio.to_thread(encode, content) if len(content) > _THREAD_SIZE else encode(content)
        # vLLM goes by the bytes of a download and not by its Content-Type, so the type is omitted here too.
        return "data:application/octet-stream;base64," + strings.hold(encoded)

    async def _hash(self, pieces: Sequence[Piece]) -> str:
        digest = blake3(key=self._key)
        for piece in pieces:
            if len(piece) > _THREAD_SIZE:
                await asyncio.to_thread(digest.update, piece)
            else:
                digest.update(piece)
        return digest.hexdigest()


def _read_data_url(modality: Modality, url: Sequence[Piece]) -> tuple[list[Piece], bool]:
    """Return a data URL's JSON from its comma on, and whether vLLM reads the data as a list of frames."""
    header, comma, _ = start_of(url, _MAX_HEADER_LENGTH).partition(b",")
    # An engine reads JSON's escapes, so one must not hide where the data starts or what its type is.
    unescaped = _ASCII_ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), header)
    if not comma or not header.endswith(b";base64") or b"," in unescaped:
        raise ApiError.of(400, "A data URL must have the form data:TYPE;base64,DATA", "messages")
    data: list[Piece] = []
    skipped = len(header)
    for piece in url:
        if skipped < len(piece):
            data.append(memoryview(piece)[max(0, skipped) :])
        skipped -= len(piece)
    # Of all media types, only this one changes how vLLM reads the data.
    written = unescaped if modality == "video" else header
    return data, written.lower().replace(b"\\/", b"/").startswith(b'"data:video/jpeg;')
