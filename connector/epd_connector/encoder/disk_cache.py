"""This module keeps embeddings on disks: an encoder's own tiers, and the storage that all pods share."""

import contextlib
import threading
from concurrent.futures import Future
from typing import NamedTuple

from epd_connector.contracts.keys import ClusterKey, Identity
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import CrossEncoderSettings, Disks, EncoderCacheSettings
from epd_connector.disk import open_store
from epd_connector.disk.faults import DiskError, Fault
from epd_connector.encoder.output import HEADER_SIZE, EncoderOutput, as_safetensors, from_safetensors
from epd_connector.memory.host import HOST_MEMORY


class DiskCache:
    """A disk cache stores encoder outputs by identifier in one disk store."""

    def __init__(
        self, disks: Disks, key: ClusterKey, identity: Identity, bounds: CrossEncoderSettings, stats: Stats
    ) -> None:
        self.store = open_store(disks, key, identity, stats)
        self._bounds = bounds
        self._lock = threading.Lock()
        self._pending_items = self._pending_size = 0

    def publish(self, identifier: str, output: EncoderOutput) -> None:
        """Start to write an output. It keeps its memory until it is written, so the backlog has bounds."""
        key, size = _key(identifier), len(output.memory)
        if self.store.touch(key):
            return
        if (file := as_safetensors(output)) is None:
            self.store.skip_write(DiskError(Fault.INTERNAL, f"embeddings of {output.shape.dtype} are not stored"))
        elif self._add_pending(1, size):
            self.store.write(key, file, lambda _: self._add_pending(-1, -size))
        else:
            self.store.skip_write(DiskError(Fault.BACKLOG, "an item is past max_pending_items or max_pending_size"))

    def read(self, identifier: str, limit: int) -> EncoderOutput | None:
        """Return an output, or None. This blocks for at most the disks' timeout."""
        files: list[memoryview] = []

        def allocate(size: int) -> memoryview:
            if size > limit + HEADER_SIZE:
                raise DiskError(Fault.TOO_LARGE, f"an item has {size} bytes, and the buffer {limit}")
            files.append(HOST_MEMORY.take(size))
            return files[-1]

        found: Future[bool] = Future()
        self.store.read(_key(identifier), allocate, found.set_result)
        try:
            return from_safetensors(files[-1]) if found.result() else None
        except DiskError as error:
            self.store.reject(_key(identifier), error)
            return None

    def _add_pending(self, items: int, size: int) -> bool:
        with self._lock:
            items, size = self._pending_items + items, self._pending_size + size
            if fits := items <= self._bounds.max_pending_items and size <= self._bounds.max_pending_size:
                self._pending_items, self._pending_size = items, size
        return fits


class DiskCaches(NamedTuple):
    """A rank has up to two disk caches, and writes to both."""

    offload: DiskCache | None = None
    shared: DiskCache | None = None

    @property
    def busy(self) -> bool:
        return any(cache.store.busy for cache in self if cache)

    def publish(self, identifier: str, output: EncoderOutput) -> None:
        for cache in filter(None, self):
            cache.publish(identifier, output)


NO_DISK_CACHES = DiskCaches()


def open_disk_caches(
    settings: EncoderCacheSettings, key: ClusterKey, identity: Identity, stats: Stats, closing: contextlib.ExitStack
) -> DiskCaches:
    def opened(disks: Disks | None) -> DiskCache | None:
        if disks is None:
            return None
        cache = DiskCache(disks, key, identity, settings.cross_encoder_cache, stats)
        closing.callback(cache.store.close)
        return cache

    return DiskCaches(opened(settings.offload), opened(settings.shared_storage))


def _key(identifier: str) -> bytes:
    return identifier.encode(errors="surrogatepass")
