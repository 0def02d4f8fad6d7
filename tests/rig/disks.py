"""A disk store that tests can call and wait for."""

import collections
import contextlib
import random
from concurrent.futures import Future
from pathlib import Path

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.metrics import Stats, merge
from epd_connector.contracts.settings import OffloadSettings, SharedStorageSettings, TierSettings
from epd_connector.disk.store import DiskStore
from rig.paths import CHECKOUT

KEY = "the key of the store under test"
IDENTITY = {"weights": "under test"}
MIB = 1 << 20
ENTRY = 100_000
"""Ten fit in a mebibyte."""

FORMAT_1 = CHECKOUT / "tests" / "disk" / "format-1"
FORMAT_1_KEY = "the key of the format 1 fixture"
FORMAT_1_IDENTITY = {
    "vllm": "0.35.0",
    "weights": "org/modèle@main",
    "dtype": "torch.float32",
    "quantization": "None",
    "fingerprint": "0123456789abcdef",
    "cache": "encoder",
}


def content_of(key, size=ENTRY):
    return random.Random(key).randbytes(size)


def entries_in(folder):
    return sorted(path for path in Path(folder).glob("*") if path.name != "journal")


def bytes_in(folder):
    """What the files take on the disk. Hold the folder's lock, or stop the writers, for an exact figure."""
    total = 0
    for path in Path(folder).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            total += max(status.st_size, status.st_blocks * 512)
    return total


def offload(ssd, size=MIB, hdd=None, hdd_size=2 * MIB, timeout=30.0):
    slow = hdd and TierSettings(folder=str(hdd), size=hdd_size)
    return OffloadSettings(ssd=TierSettings(folder=str(ssd), size=size), hdd=slow, timeout=timeout)


def shared(folder, size=None, timeout=30.0):
    return SharedStorageSettings(folder=str(folder), size=size, timeout=timeout)


class Stored:
    def __init__(self, disks, key=KEY, identity=IDENTITY):
        self._stats, self._figures = Stats(), {}
        self.store = DiskStore(disks, ClusterKey(key), identity, self._stats)
        self.close = self.store.close

    @property
    def figures(self):
        self._figures = merge(self._figures, self._stats.take())
        return collections.Counter(self._figures)

    @property
    def failures(self):
        prefix = "disk_failures:"
        return {key.removeprefix(prefix): n for key, n in self.figures.items() if key.startswith(prefix) and n}

    def name(self, key):
        return self.store._namespace.name(key.encode())

    def start_put(self, key, content=None):
        done = Future()
        self.store.write(key.encode(), [memoryview(content_of(key) if content is None else content)], done.set_result)
        return done

    def put(self, key, content=None):
        return self.start_put(key, content).result(60)

    def fill(self, prefix, count):
        keys = [f"{prefix}{number}" for number in range(count)]
        assert all(map(self.put, keys))
        return keys

    def start_get(self, key):
        done, memory = Future(), bytearray()

        def allocate(size):
            memory.extend(bytes(size))
            return memoryview(memory)

        self.store.read(key.encode(), allocate, lambda found: done.set_result(bytes(memory) if found else None))
        return done

    def get(self, key):
        return self.start_get(key).result(60)

    def where(self, key):
        """The tiers that have it. This does not count as a use."""
        return [tier.label for tier in self.store._tiers if tier.index.has(self.name(key))]
