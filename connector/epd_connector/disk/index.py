"""This module indexes one folder in memory. It does no I/O, so an engine's loop may ask it."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable

from epd_connector.disk.entry import PART
from epd_connector.disk.journal import Change, Kind

BLOCK = 4096
MAX_PENDING = 4096


def on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Index:
    """The index lists a folder's files in the order of eviction: other namespaces first, then least recently used."""

    def __init__(self, prefix: str, pinned: Collection[str]) -> None:
        self._prefix, self._pinned = prefix, pinned
        self._lock = threading.Lock()
        self._own: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._stale: OrderedDict[str, int] = OrderedDict()  # of other namespaces
        self._parts: OrderedDict[str, int] = OrderedDict()
        self._leaving: set[str] = set()
        self._used: dict[str, None] = {}
        self.size = self.stale_size = self._added = 0

    @property
    def entries(self) -> int:
        return len(self._own)

    def has(self, name: str) -> bool:
        with self._lock:
            return name in self._own and name not in self._leaving

    def size_of(self, name: str) -> int:
        return self._own.get(name, 0)

    def use(self, name: str) -> None:
        with self._lock:
            if name in self._own:
                self._own.move_to_end(name)
            if len(self._used) < MAX_PENDING:
                self._used[name] = None

    def renew_pins(self, after: int) -> None:
        """Other processes know of a pin only as a use, so it is used again whenever `after` bytes have come in."""
        if self._added > after:
            self._added = 0
            for name in filter(self.has, list(self._pinned)):
                self.use(name)

    def invalidate(self, name: str) -> None:
        """Make an entry a miss from now on. Its size counts until its file has gone."""
        with self._lock:
            if name in self._own or len(self._leaving) < MAX_PENDING:
                self._leaving.add(name)

    def take_used(self) -> list[str]:
        with self._lock:
            used, self._used = self._used, {}
        return list(used)

    def invalidated(self) -> list[str]:
        with self._lock:
            return list(self._leaving)

    def parts(self) -> list[str]:
        with self._lock:
            return list(self._parts)

    def oldest(self, wanted: int) -> dict[str, int]:
        """Return the oldest unpinned entries that together take `wanted` bytes, or all of them."""
        found = {}
        with self._lock:
            for name, size in itertools.chain(self._stale.items(), self._own.items()):
                if wanted <= 0:
                    break
                if name not in self._pinned:
                    found[name] = size
                    wanted -= size
        return found

    def invalidate_unpinned(self, names: Iterable[str]) -> list[str]:
        """A lookup pins before it asks `has`, so it either keeps an entry or misses it."""
        with self._lock:
            free = [name for name in names if name not in self._pinned]
            self._leaving.update(free)
        return free

    def revalidate(self, names: Iterable[str]) -> None:
        with self._lock:
            self._leaving.difference_update(names)

    def apply(self, changes: Iterable[Change]) -> None:
        for kind, name, size in changes:
            group = self._parts if name.endswith(PART) else self._own if name.startswith(self._prefix) else self._stale
            with self._lock:
                if kind is Kind.USE:
                    if name in group:
                        group.move_to_end(name)
                    continue
                self._leaving.discard(name)
                growth = size - group.pop(name, 0)
                if kind is Kind.ADD:
                    group[name] = size
                self.size += growth
                self._added += growth if kind is Kind.ADD and group is not self._parts else 0
                self.stale_size += growth if group is self._stale else 0

    def replace(self, files: Iterable[Change]) -> None:
        fresh = Index(self._prefix, self._pinned)
        fresh.apply(files)
        with self._lock:
            self._own, self._stale, self._parts = fresh._own, fresh._stale, fresh._parts
            self.size, self.stale_size = fresh.size, fresh.stale_size
