"""This module keeps embeddings on disks: an encoder's own tiers, and the storage that all pods share.

An entry is a safetensors file. That package would copy the embeddings, and hold the engine loop's GIL meanwhile. So the
header is made here, without torch.
"""

import contextlib
import struct
import threading
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from epd_connector.contracts.handoff import Count
from epd_connector.contracts.keys import ClusterKey, Identity
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import CrossEncoderSettings, Disks, EncoderCacheSettings
from epd_connector.disk.faults import DiskError, Fault
from epd_connector.disk.store import DiskStore
from epd_connector.encoder.store import EncoderOutput
from epd_connector.memory.host import HOST_MEMORY
from epd_connector.transport.messages import Item

HEADER_SIZE = 128
"""What is written, padded so that the values are aligned."""

_DTYPES = {
    # The code in the file: torch's name, and the bytes of one value.
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "U8": ("uint8", 1),
}
_CODES = {name: code for code, (name, _) in _DTYPES.items()}
_LENGTH = struct.Struct("<Q")


class DiskCache:
    """A disk cache stores encoder outputs by identifier in one disk store."""

    def __init__(
        self, disks: Disks, key: ClusterKey, identity: Identity, bounds: CrossEncoderSettings, stats: Stats
    ) -> None:
        self.store = DiskStore(disks, key, identity, stats)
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


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[Count, Count]
    data_offsets: tuple[int, int]


class _Header(msgspec.Struct):
    embeddings: _Tensor


def as_safetensors(output: EncoderOutput) -> list[memoryview] | None:
    """Return the file in parts, or None for a dtype that is not stored."""
    item = output.shape
    if item.dtype not in _CODES:
        return None
    header = _Header(_Tensor(_CODES[item.dtype], (item.rows, item.width), (0, len(output.memory))))
    text = msgspec.json.encode(header).ljust(HEADER_SIZE - _LENGTH.size)
    return [memoryview(_LENGTH.pack(len(text)) + text), output.memory]


def from_safetensors(file: memoryview) -> EncoderOutput:
    """Return the embeddings without a copy, or raise DiskError if the header does not describe the values."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(file)[0]
        tensor = msgspec.json.decode(file[_LENGTH.size : start], type=_Header).embeddings
        dtype, value_size = _DTYPES[tensor.dtype]
    except (struct.error, ValueError, RecursionError, KeyError):
        raise DiskError(Fault.CORRUPT, "an entry has no header of embeddings") from None
    (rows, width), values = tensor.shape, file[start:]
    if tensor.data_offsets != (0, len(values)) or rows * width * value_size != len(values):
        raise DiskError(Fault.CORRUPT, f"an entry's {len(values)} bytes are not {rows} by {width} of {dtype}")
    return EncoderOutput(Item(rows, width, dtype), values)
