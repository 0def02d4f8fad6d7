"""The encoder cache index knows which items an encoder has just offered, or is computing.

The next request for such an item need not call the encoder. Its offer has no lease, and holds only while the encoder
has room. So it is trusted for a short time, and for a small share of the encoder's buffer. If it has gone all the same,
the request calls the encoder after all.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from epd_router.state.encodings import Encoding
from epd_router.state.endpoints import EndpointRegistry

TRUSTED_FOR = 30.0
MAX_ITEMS = 4096
SHARE_OF_THE_BUFFER = 4
_MOST_WAITS = 2


class Key(NamedTuple):
    """An item has other embeddings under each fingerprint."""

    fingerprint: str
    item_id: str


class _Entry(NamedTuple):
    encoding: Encoding
    until: float
    written: int


class EncoderCacheIndex:
    """This holds the recent encodings, and lets requests for one item share one call."""

    def __init__(self, endpoints: EndpointRegistry, buffer_size: int) -> None:
        self._endpoints, self._window = endpoints, buffer_size // SHARE_OF_THE_BUFFER
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._written: dict[str, int] = {}
        self._coming: dict[Key, asyncio.Event] = {}
        self._changes = endpoints.encoder_changes

    async def find(self, key: Key) -> Encoding | None:
        """Return the item's encoding, after waiting for a call that is under way.

        If the request that makes that call fails or leaves, those that waited do not queue behind each other for long.
        """
        for _ in range(_MOST_WAITS):
            if (encoding := self._get(key)) or not (coming := self._coming.get(key)):
                return encoding
            await coming.wait()
        return self._get(key)

    @contextmanager
    def encoding(self, key: Key) -> Iterator[None]:
        """Have other requests wait for the item while the block runs."""
        done = self._coming[key] = asyncio.Event()
        try:
            yield
        finally:
            done.set()
            if self._coming.get(key) is done:
                del self._coming[key]

    def add(self, key: Key, encoding: Encoding) -> None:
        self._drop_if_encoders_changed()
        encoder = encoding.encoder.name
        written = self._written[encoder] = self._written.get(encoder, 0) + encoding.size
        self._entries[key] = _Entry(encoding.without_leases(), time.monotonic() + TRUSTED_FOR, written)
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_ITEMS:
            self._entries.popitem(last=False)

    def has(self, key: Key) -> bool:
        return self._get(key) is not None

    def forget(self, key: Key) -> None:
        self._entries.pop(key, None)

    def _get(self, key: Key) -> Encoding | None:
        self._drop_if_encoders_changed()
        entry = self._entries.get(key)
        if not entry or entry.until <= time.monotonic():
            return None
        return entry.encoding if self._written[entry.encoding.encoder.name] - entry.written < self._window else None

    def _drop_if_encoders_changed(self) -> None:
        """Forget all, since an encoder that comes back has lost its outputs, and one that joins takes over items."""
        if self._changes != self._endpoints.encoder_changes:
            self._changes = self._endpoints.encoder_changes
            self._entries.clear()
            self._written.clear()
