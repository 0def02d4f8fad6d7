"""This module lets the processes that share a folder lock it, and tell each other what they changed.

The entries' files are the truth. The journal is a ring of the latest changes that saves listing the folder again, so it
may be lost at any time. It needs only what NFS gives: a lock, which also makes the client read the file afresh.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from epd_connector.disk.entry import FILE_NAME

JOURNAL = "journal"
FILE_MODE = 0o660

_FOLDER_MODE = 0o2770
_MAGIC = b"EPDJRNL1"
_HEADER = struct.Struct("<8s16sQQ24x")  # magic, epoch, slots, changes so far
_CHANGE = struct.Struct("<c55pQ")
_MOST_SLOTS = 1 << 15


class Kind(Enum):
    """A change adds, uses or drops a file."""

    ADD = b"+"
    USE = b"="
    DROP = b"-"


class Change(NamedTuple):
    """A change is one record of the journal."""

    kind: Kind
    name: str
    size: int = 0


class Position(NamedTuple):
    """A position counts the changes in one journal file, which its epoch names."""

    epoch: bytes
    changes: int


def slots_for(capacity: int) -> int:
    """The ring takes at most a 64th of the folder."""
    return min(_MOST_SLOTS, capacity // 64 // _CHANGE.size)


def ring_size(slots: int) -> int:
    return _HEADER.size + slots * _CHANGE.size


def open_to_the_group(target: int | Path, mode: int = FILE_MODE) -> None:
    """Set the mode whatever the umask, as pods may run as different users. Some file systems have no modes."""
    with contextlib.suppress(OSError):
        os.chmod(target, mode)  # noqa: PTH101 (it may be a descriptor)


def position_without_the_lock(folder: Path) -> Position | None:
    """Return the position one change early, as the lock's holder may have announced a file and not yet made it."""
    try:
        with (folder / JOURNAL).open("rb", buffering=0) as file:
            _, epoch, _, changes = _HEADER.unpack(file.read(_HEADER.size))
    except (OSError, struct.error):
        return None
    return Position(epoch, max(0, changes - 1))


class Journal:
    """The journal is a ring of changes in a file, and is valid only while that file is locked."""

    def __init__(self, descriptor: int, slots: int, fewest: int) -> None:
        self._descriptor = descriptor
        magic, epoch, self.slots, changes = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size))
        self.position = Position(epoch, changes)
        if magic != _MAGIC or not fewest <= self.slots <= slots or changes >= 1 << 62:
            self.slots, self.position = slots, Position(os.urandom(16), 0)
            os.ftruncate(descriptor, 0)
            open_to_the_group(descriptor)
            self._write_header()

    def since(self, seen: Position | None) -> list[Change] | None:
        """Return the changes after a position, or None if the ring no longer has them all."""
        epoch, end = self.position
        if seen is None or seen.epoch != epoch or not 0 <= end - seen.changes <= self.slots:
            return None
        runs = self._runs(seen.changes, end - seen.changes)
        data = b"".join(os.pread(self._descriptor, size, offset) for offset, size in runs)
        try:
            changes = [Change(Kind(kind), name.decode(), size) for kind, name, size in _CHANGE.iter_unpack(data)]
        except (ValueError, struct.error):
            return None
        whole = len(changes) == end - seen.changes and all(FILE_NAME.fullmatch(each.name) for each in changes)
        return changes if whole else None

    def append(self, changes: Sequence[Change]) -> None:
        if not changes:
            return
        kept, end = changes[-self.slots :], self.position.changes + len(changes)
        data = b"".join(_CHANGE.pack(kind.value, name.encode(), size) for kind, name, size in kept)
        for offset, size in self._runs(end - len(kept), len(kept)):
            os.pwrite(self._descriptor, data[:size], offset)
            data = data[size:]
        self.position = self.position._replace(changes=end)
        self._write_header()

    def _runs(self, first: int, count: int) -> Iterator[tuple[int, int]]:
        while count:
            slot = first % self.slots
            run = min(count, self.slots - slot)
            yield ring_size(slot), run * _CHANGE.size
            first, count = first + run, count - run

    def _write_header(self) -> None:
        os.pwrite(self._descriptor, _HEADER.pack(_MAGIC, self.position.epoch, self.slots, self.position.changes), 0)


@contextlib.contextmanager
def locked_journal(folder: Path, slots: int = _MOST_SLOTS, fewest: int = 1) -> Iterator[Journal]:
    """Lock the folder's journal. It is opened each time, so emptying the folder under running engines is safe."""
    path, flags = folder / JOURNAL, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    try:
        descriptor = os.open(path, flags, FILE_MODE)
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            open_to_the_group(folder, _FOLDER_MODE)
        descriptor = os.open(path, flags, FILE_MODE)
    with contextlib.ExitStack() as held:
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep the lock
        yield Journal(descriptor, slots, fewest)
