"""This package keeps embeddings and KV cache on disks. docs/storage-format.md describes its files."""

from typing import TYPE_CHECKING

from epd_connector.contracts.keys import ClusterKey, Identity
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import Disks

if TYPE_CHECKING:
    from epd_connector.disk.store import DiskStore


def open_store(disks: Disks, key: ClusterKey, identity: Identity, stats: Stats) -> "DiskStore":
    """Open the store of one identity. Only an engine with disks needs the package cryptography."""
    try:
        from epd_connector.disk.entry import Namespace
        from epd_connector.disk.store import DiskStore
    except ImportError as error:  # vLLM's images have it, but only through another package
        raise ValueError(f"A cache on disk needs the package cryptography in the engine's image: {error}") from None
    return DiskStore(disks, Namespace(key, identity), stats)
