"""This module keeps a folder that many processes share under one size cap. Every method can block on the disk.

A file is announced in the journal before it exists, and withdrawn after it has gone. So wherever a process is killed,
the others count too much and never too little.
"""

import contextlib
import errno
import fcntl
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from epd_connector.disk.entry import FILE_NAME, PART
from epd_connector.disk.faults import DiskError, Fault
from epd_connector.disk.index import Index, on_disk
from epd_connector.disk.journal import (
    FILE_MODE,
    Change,
    Journal,
    Kind,
    Position,
    locked_journal,
    open_to_the_group,
    position_without_the_lock,
    ring_size,
    slots_for,
)

_LARGEST_BATCH = 32 << 20
_TRIES_AT_CATCHING_UP = 3


class TempFile(NamedTuple):
    """An entry is written under a temporary name. The file's lock shows that its writer lives."""

    name: str
    size: int
    file: BinaryIO


class Folder:
    """A process that only reads uses this. It never lists the folder, and opens entries by name."""

    def __init__(self, path: Path, index: Index) -> None:
        self.path, self.index = path, index

    def open(self, name: str) -> BinaryIO:
        return os.fdopen(os.open(self.path / name, os.O_RDONLY | os.O_NOFOLLOW), "rb")

    def maintain(self) -> None:
        """Pass on which entries were used, and delete those that proved bad."""
        used = self._touch_used()
        if used or self.index.invalidated():
            with self._locked() as journal:
                journal.append([Change(Kind.USE, name) for name in used[-(journal.slots // 8 + 1) :]])
                self._delete(journal, self.index.invalidated())

    def _locked(self) -> AbstractContextManager[Journal]:
        return locked_journal(self.path)

    def _touch_used(self) -> list[str]:
        """A file's time is its place in the queue when the folder is next listed."""
        used = self.index.take_used()
        for name in used:
            try:
                os.utime(self.path / name)
            except FileNotFoundError:
                self.index.invalidate(name)
            except PermissionError:
                continue  # another user's file, or an unwritable folder, which is reported otherwise
        return used

    def _record(self, journal: Journal, changes: list[Change]) -> None:
        journal.append(changes)
        self.index.apply(changes)

    def _delete(self, journal: Journal, names: Collection[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        self._record(journal, [Change(Kind.DROP, name) for name in names])


class CappedFolder(Folder):
    """A process that writes uses this. It evicts the least recently used entries to stay under the cap."""

    def __init__(self, path: Path, index: Index, capacity: int, evicted: Callable[[int], None]) -> None:
        super().__init__(path, index)
        self._slots, self._evicted = slots_for(capacity), evicted
        self.room = capacity - on_disk(ring_size(self._slots))
        self._batch = min(_LARGEST_BATCH, capacity // 64)
        self._lock = threading.Lock()
        self._seen: Position | None = None
        self._listed = False
        # The ring grows only on opening, or processes with different caps would take turns at replacing it.
        self._fewest_slots = self._slots

    def maintain(self) -> None:
        """Also learn what others have done, clear up after killed writers, and get under a cap that was lowered."""
        with self._lock, contextlib.suppress(OSError):
            if not self._listed:
                self._list(position_without_the_lock(self.path))  # so it can be read even if the lock cannot be had
        with self._locked() as journal:
            self._delete(journal, [name for name in self.index.parts() if self._is_abandoned(name)])
            self._evict(journal, self.index.oldest(self.index.size - self.room))
        if not os.access(self.path, os.W_OK, effective_ids=True):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(self.path))
        self.index.renew_pins(after=self.room // 4)
        super().maintain()

    def reserve(self, size: int, may_leave: Callable[[str], bool] | None = None) -> TempFile | list[str]:
        """Return a temporary file, or else the entries that are in its way and that `may_leave` has not let go."""
        size = on_disk(size)
        if size > self.room:
            raise DiskError(Fault.TOO_LARGE, f"an entry of {size} bytes is more than the whole tier holds")
        with self._locked() as journal:
            while (lack := self.index.size + size - self.room) > 0:
                oldest = self.index.oldest(lack + self._batch)
                if sum(oldest.values()) < lack:
                    raise DiskError(Fault.ALL_PINNED, "requests are using all the entries that could make room")
                if may_leave and (kept := [name for name in oldest if not may_leave(name)]):
                    return kept
                self._evict(journal, oldest)
            name = f"{os.urandom(4).hex()}-{os.urandom(16).hex()}{PART}"
            self._record(journal, [Change(Kind.ADD, name, size)])
            file = os.fdopen(os.open(self.path / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE), "wb")
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                open_to_the_group(file.fileno())
                file.truncate(size)  # so that whoever lists the folder counts all of it
            except OSError:
                file.close()
                raise
            return TempFile(name, size, file)

    def publish(self, temp: TempFile, name: str, fill: Callable[[BinaryIO], object]) -> None:
        """Fill the file and rename it.

        There is no fsync: what a power cut tears fails authentication, and is a miss.
        """
        try:
            with temp.file as file:
                fill(file)
                file.truncate()
                os.close(os.dup(file.fileno()))  # NFS sends the bytes, and reports a full disk, on a close
                with self._locked() as journal:
                    added = Change(Kind.ADD, name, temp.size)
                    journal.append([added])
                    try:
                        (self.path / temp.name).rename(self.path / name)
                    except OSError:
                        self._delete(journal, [name])
                        raise
                    self.index.apply([added])
                    self._record(journal, [Change(Kind.DROP, temp.name)])
        except Exception:
            with contextlib.suppress(OSError):  # `maintain` will try again
                (self.path / temp.name).unlink(missing_ok=True)
                with self._locked() as journal:
                    self._delete(journal, [temp.name])
            raise

    def free_space(self, size: int) -> None:
        """Evict from a disk that is full below the cap, which would otherwise keep its old entries for ever."""
        with self._locked() as journal:
            self._evict(journal, self.index.oldest(size + self._batch))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Journal]:
        """Hold the folder's lock, with the index up to date."""
        with self._lock:
            for tries_left in reversed(range(_TRIES_AT_CATCHING_UP)):
                with locked_journal(self.path, self._slots, self._fewest_slots) as journal:
                    self._fewest_slots = 1
                    changes = self._changes(journal)
                    if changes is None and not tries_left:  # the others go round the ring faster than we can list
                        self._list(journal.position)
                        changes = []
                    if changes is not None:
                        self.index.apply(changes)
                        try:
                            self._withdraw_if_never_made(journal, changes[-1:])
                            yield journal
                        finally:
                            self._seen = journal.position
                        return
                self._list(journal.position)

    def _changes(self, journal: Journal) -> list[Change] | None:
        """Return others' changes, or None if the folder must be listed.

        A damaged size would empty the folder, or take its room for good.
        """
        changes = journal.since(self._seen)
        if changes and any(size > (self.room if kind is Kind.ADD else 0) for kind, _, size in changes):
            return None
        return changes

    def _withdraw_if_never_made(self, journal: Journal, last: list[Change]) -> None:
        """The last holder of the lock may have been killed just after it announced a file."""
        for kind, name, _ in last:
            if kind is Kind.ADD and not name.endswith(PART) and not (self.path / name).exists():
                self._record(journal, [Change(Kind.DROP, name)])

    def _list(self, before: Position | None) -> None:
        """Others may write meanwhile: the journal from `before` puts right what the listing gets wrong."""
        found = []
        with os.scandir(self.path) as files:
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    if FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        status = file.stat()
                        found.append((status.st_mtime_ns, file.name, on_disk(status.st_size)))
        self.index.replace(Change(Kind.ADD, name, size) for _, name, size in sorted(found))
        self._listed, self._seen = True, before

    def _evict(self, journal: Journal, names: Collection[str]) -> None:
        leaving = self.index.invalidate_unpinned(names)
        try:
            self._delete(journal, leaving)
        except OSError:
            self.index.revalidate(leaving)
            raise
        self._evicted(len(leaving))

    def _is_abandoned(self, name: str) -> bool:
        try:
            with self.open(name) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True
