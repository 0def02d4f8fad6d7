"""A folder's journal becomes the input under a running engine, which must go on storing entries.

An odd first byte keeps the journal's header, and adds the rest as changes that the engine has not seen.
"""

import struct
import tempfile
from pathlib import Path

from epd_connector.disk.folder import CappedFolder, Folder
from epd_connector.disk.index import BLOCK, Index
from epd_connector.disk.journal import JOURNAL

CAPACITY = 1 << 18
PREFIX = "0000aaaa-"
OLD, NEW, OTHER = (PREFIX + digit * 32 for digit in "123")
CONTENT = b"an entry"
HEADER, CHANGE = struct.Struct("<8s16sQQ24x"), struct.Struct("<c55pQ")


def put(folder, name):
    folder.publish(folder.reserve(len(CONTENT)), name, lambda file: file.write(CONTENT))


def with_changes(journal, changes):
    magic, epoch, slots, count = HEADER.unpack_from(journal)
    added = -(-len(changes) // CHANGE.size)
    return HEADER.pack(magic, epoch, slots, count + added) + journal[HEADER.size :] + changes


def survive(damage):
    """Returns the entries that are left after `damage` has changed the journal's bytes and one more was stored."""
    with tempfile.TemporaryDirectory() as place:
        path = Path(place)
        folder = CappedFolder(path, Index(PREFIX, ()), CAPACITY, lambda _: None)
        put(folder, OLD)
        damaged = damage((path / JOURNAL).read_bytes())
        (path / JOURNAL).write_bytes(damaged)
        folder.maintain()
        put(folder, NEW)
        assert folder.index.has(NEW) and (path / NEW).read_bytes() == CONTENT
        assert BLOCK <= folder.index.size <= folder.room
        left = {file.name for file in path.iterdir()} - {JOURNAL}

        folder.free_space(CAPACITY)
        folder.maintain()
        assert folder.index.size == 0, "no room is lost for good"

        (path / JOURNAL).write_bytes(damaged)
        reader = Folder(path, Index(PREFIX, ()))
        reader.index.use(OLD)
        reader.maintain()
        return left


def run(data: bytes) -> None:
    if data:
        survive(lambda journal: with_changes(journal, data[1:]) if data[0] % 2 else data[1:])


CHANGES = [
    CHANGE.pack(kind, name.encode(), size)
    for kind, size in [(b"+", BLOCK), (b"=", 0), (b"-", 0)]
    for name in (OLD, OTHER, f"{OTHER}.part", "ffffffff-" + "4" * 32)
]
SEEDS = [
    *(b"\1" + change for change in CHANGES),
    b"\1" + b"".join(CHANGES),
    b"\0" + HEADER.pack(b"EPDJRNL1", bytes(16), 64, len(CHANGES)) + b"".join(CHANGES),
]
