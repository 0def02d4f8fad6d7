"""Embeddings on disks: an encoder's own tiers, and the storage that all pods share."""

import contextlib
import threading
from concurrent.futures import Future
from typing import NamedTuple

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import CrossEncoderSettings, Disks, EncoderCacheSettings
from epd_connector.disk import open_store
from epd_connector.disk.faults import DiskError, Fault
from epd_connector.encoder import stored_file
from epd_connector.encoder.output import Output
from epd_connector.memory.host import HOST_MEMORY
from epd_connector.transport.identity import Identity


class Archive:
    def __init__(
        self, disks: Disks, key: ClusterKey, identity: Identity, bounds: CrossEncoderSettings, stats: Stats
    ) -> None:
        self.store = open_store(disks, key, identity, stats)
        self._bounds = bounds
        self._lock = threading.Lock()
        self._pending_items = self._pending_size = 0

    def publish(self, identifier: str, output: Output) -> None:
        """Returns at once. What waits for the disk keeps its memory, so the wait has bounds."""
        key, size = _key(identifier), len(output.memory)
        if self.store.touch(key):
            return
        if (file := stored_file.as_safetensors(output)) is None:
            self.store.skip_write(DiskError(Fault.INTERNAL, f"embeddings of {output.shape.dtype} are not stored"))
        elif self._add_pending(1, size):
            self.store.write(key, file, lambda _: self._add_pending(-1, -size))
        else:
            self.store.skip_write(DiskError(Fault.BACKLOG, "an item is past max_pending_items or max_pending_size"))

    def read(self, identifier: str, limit: int) -> Output | None:
        """Waits, for at most the disks' timeout."""
        files: list[memoryview] = []

        def allocate(size: int) -> memoryview:
            if size > limit + stored_file.HEADER_SIZE:
                raise DiskError(Fault.TOO_LARGE, f"an item has {size} bytes, and the buffer {limit}")
            files.append(HOST_MEMORY.take(size))
            return files[-1]

        found: Future[bool] = Future()
        self.store.read(_key(identifier), allocate, found.set_result)
        try:
            return stored_file.from_safetensors(files[-1]) if found.result() else None
        except DiskError as error:
            self.store.reject(_key(identifier), error)
            return None

    def _add_pending(self, items: int, size: int) -> bool:
        with self._lock:
            items, size = self._pending_items + items, self._pending_size + size
            if fits := items <= self._bounds.max_pending_items and size <= self._bounds.max_pending_size:
                self._pending_items, self._pending_size = items, size
        return fits


class Archives(NamedTuple):
    offload: Archive | None = None
    shared: Archive | None = None

    @property
    def busy(self) -> bool:
        return any(archive.store.busy for archive in self if archive)

    def publish(self, identifier: str, output: Output) -> None:
        for archive in filter(None, self):
            archive.publish(identifier, output)


NO_ARCHIVES = Archives()


def open_archives(
    settings: EncoderCacheSettings, key: ClusterKey, identity: Identity, stats: Stats, closing: contextlib.ExitStack
) -> Archives:
    def opened(disks: Disks | None) -> Archive | None:
        if disks is None:
            return None
        archive = Archive(disks, key, identity, settings.cross_encoder_cache, stats)
        closing.callback(archive.store.close)
        return archive

    return Archives(opened(settings.offload), opened(settings.shared_storage))


def _key(identifier: str) -> bytes:
    return identifier.encode(errors="surrogatepass")
