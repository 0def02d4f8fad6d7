"""Each fault of a file or a disk gives a miss and a metric, and the store works again once it has passed."""

import errno
import fcntl
import importlib
import os
import shutil
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import pytest

from epd_connector.disk import workers
from rig.disks import ENTRY, MIB, content_of, entries_in, offload, shared
from rig.mounts import small_disk
from rig.wait import until

SHORT = 0.3
NOBODY = 65534


def flipped(offset):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return flip


def swapped(path):
    shutil.copy(next(other for other in entries_in(path.parent) if other != path), path)


DAMAGE = {
    **{f"a bit flipped at {at}": (flipped(at), "corrupt") for at in (0, 8, 12, 19, 20, 52, 64, ENTRY // 2, -1)},
    **{f"cut to {size}": (lambda path, size=size: os.truncate(path, size), "corrupt") for size in (0, 30, ENTRY + 79)},
    "grown": (lambda path: os.truncate(path, ENTRY + 81), "corrupt"),
    "swapped": (swapped, "corrupt"),
    "deleted": (lambda path: path.unlink(), "missing"),
}


@pytest.mark.parametrize(("damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_file_damaged_after_its_lookup_is_a_miss_and_is_written_anew(opened, tmp_path, damage, reason):
    store = opened(offload(tmp_path / "ssd"))
    store.fill("a", 2)
    path = tmp_path / "ssd" / store.name("a0")
    written = path.stat().st_mtime_ns
    until(lambda: store.store.pin(b"a0") and path.stat().st_mtime_ns > written, "the lookup to reach the disk")
    with store.store._tiers[0].folder._lock:  # or tidying may notice first
        damage(path)
        assert (store.get("a0"), store.failures, store.figures["disk_misses:ssd"]) == (None, {f"ssd:{reason}": 1}, 1)
    assert not store.store.pin(b"a0")
    until(lambda: not os.path.lexists(path), "the file to be deleted")
    assert (store.put("a0"), store.get("a0"), store.get("a1")) == (True, content_of("a0"), content_of("a1"))


@pytest.fixture
def not_root():
    """A folder, and a user whom file modes bind."""
    user = os.geteuid()
    importlib.import_module("epd_connector.disk.store")  # that user may be unable to read the checkout
    os.seteuid(user or NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)


def test_a_file_made_unreadable_after_its_lookup_is_a_miss_and_is_written_anew(not_root, opened):
    store = opened(offload(not_root))
    assert (store.put("a"), store.store.pin(b"a")) == (True, True)
    (not_root / store.name("a")).chmod(0)
    assert (store.get("a"), store.get("a"), store.failures) == (None, None, {"ssd:denied": 2})
    assert (store.put("a"), store.get("a")) == (True, content_of("a"))


@pytest.mark.parametrize(("number", "times"), [(errno.EMFILE, 3), (errno.EIO, 1)])
def test_an_error_that_passes_deletes_nothing(opened, tmp_path, number, times):
    store = opened(offload(tmp_path))
    store.put("a")
    for _ in range(2):
        with mock.patch.object(store.store._tiers[0].folder, "open", side_effect=OSError(number, "passing")):
            assert [store.get("a") for _ in range(times)] == [None] * times
        assert store.get("a") == content_of("a")
    assert store.failures == {"ssd:io_error": 2 * times}


def test_a_symbolic_link_is_not_followed(opened, tmp_path):
    store = opened(offload(tmp_path / "ssd"))
    store.put("a")
    path = tmp_path / "ssd" / store.name("a")
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert (store.get("a"), store.failures) == (None, {"ssd:io_error": 1})


def test_a_folder_of_another_user_is_reported_at_the_start(not_root, opened, caplog):
    not_root.chmod(0o555)
    assert opened(offload(not_root / "ssd")).failures == {"ssd:denied": 1}
    assert f"This engine runs as user {os.geteuid()}" in caplog.text


def test_a_file_of_another_key_under_our_name_is_a_miss(opened, tmp_path):
    ours, theirs = opened(shared(tmp_path)), opened(shared(tmp_path, MIB), key="another key of another cluster")
    theirs.put("a")
    shutil.copy(tmp_path / theirs.name("a"), tmp_path / ours.name("a"))
    assert (ours.get("a"), ours.failures) == (None, {"shared:corrupt": 1})


def test_a_reader_that_finds_a_bad_file_lets_the_writer_replace_it(opened, tmp_path):
    reader, writer = opened(shared(tmp_path)), opened(shared(tmp_path, MIB))
    writer.put("a")
    flipped(100)(tmp_path / writer.name("a"))
    assert reader.get("a") is None
    until(lambda: not writer.where("a"), "the writer to hear of it")
    assert (writer.put("a"), reader.get("a")) == (True, content_of("a"))


def test_files_that_have_gone_before_their_eviction_do_no_harm(opened, tmp_path):
    store = opened(offload(tmp_path / "ssd", hdd=tmp_path / "hdd"))
    store.fill("a", 10)
    for path in entries_in(tmp_path / "ssd"):
        path.unlink()
    assert [store.get(key) for key in store.fill("b", 12)[-2:]] == [content_of("b10"), content_of("b11")]
    assert store.failures == {}


@pytest.mark.parametrize("harm", ["emptied", "garbled"])
def test_a_folder_that_loses_its_journal_under_the_store_recovers(opened, tmp_path, harm):
    store = opened(offload(tmp_path / "ssd"))
    store.fill("a", 3)
    with store.store._tiers[0].folder._lock:
        if harm == "emptied":
            shutil.rmtree(tmp_path / "ssd")
        else:
            (tmp_path / "ssd" / "journal").write_bytes(b"EPDJRNL1" + content_of("noise", 5000))
    assert (store.put("b"), store.get("b")) == (True, content_of("b"))
    assert store.figures["disk_bytes:ssd"] == (1 if harm == "emptied" else 4) * 102_400


def test_a_full_disk_fails_a_write_that_leaves_nothing_and_the_oldest_make_room(opened, tmp_path):
    with small_disk(tmp_path / "disk", MIB // 2) as disk:
        store = opened(offload(disk.path, 100 * MIB))
        assert [store.put(f"a{number}") for number in range(6)] == [True] * 5 + [False]
        assert (store.get("a5"), store.failures) == (None, {"ssd:disk_full": 1})
        assert not [path for path in entries_in(disk.path) if path.suffix]
        assert (store.put("a5"), store.get("a5"), store.get("a0")) == (True, content_of("a5"), None)
        store.close()


def test_a_read_only_folder_is_reported_at_the_start_and_still_read(opened, tmp_path, caplog):
    with small_disk(tmp_path / "disk") as disk:
        first = opened(offload(disk.path))
        first.put("old")
        first.close()
        disk.remount("ro")
        store = opened(offload(disk.path))
        assert f"cannot write to {disk.path}" in caplog.text
        assert (store.figures["disk_writable:ssd"], store.failures) == (0, {"ssd:denied": 1})
        assert (store.put("new"), store.get("new"), store.get("old")) == (False, None, content_of("old"))
        assert store.failures == {"ssd:denied": 2}

        disk.remount("rw")
        until(lambda: store.figures["disk_writable:ssd"], "the folder to be found writable")
        assert store.put("new")
        store.close()


def test_a_folder_that_cannot_be_made_is_reported(opened, tmp_path, caplog):
    (tmp_path / "file").touch()
    store = opened(offload(tmp_path / "file" / "ssd"))
    assert "Not a directory" in caplog.text
    assert (store.put("a"), store.get("a"), store.figures["disk_writable:ssd"]) == (False, None, 0)


def test_the_slow_disk_takes_what_a_broken_or_small_fast_one_cannot(opened, tmp_path):
    (tmp_path / "file").touch()
    for ssd, content in (tmp_path / "file" / "ssd", b"small"), (tmp_path / "ssd", bytes(MIB)):
        store, key = opened(offload(ssd, hdd=tmp_path / "hdd")), str(ssd)
        assert (store.put(key, content), store.get(key)) == (True, content)
        store.store.drain()
        assert (store.where(key), store.failures.keys() <= {"ssd:io_error"}) == (["hdd"], True)


def test_a_hung_folder_costs_misses_and_then_no_more_waits(opened, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        store = opened(offload(disk.path / "ssd", timeout=SHORT))
        until(lambda: store.put("a"), "a write")
        before = store.failures.get("ssd:timeout", 0)
        with disk.hung():
            calls = [store.start_get("a") for _ in range(workers.MAX_HUNG)] + [store.start_put("b")]
            assert [call.result(30) for call in calls] == [None] * workers.MAX_HUNG + [False]
            until(lambda: store.start_get("a").done(), "a read to be refused at once")
            assert store.failures["ssd:timeout"] >= before + workers.MAX_HUNG + 2

            late = opened(offload(disk.path / "other", timeout=SHORT))
            assert (late.failures, late.figures["disk_writable:ssd"], late.get("a")) == ({"ssd:timeout": 1}, 0, None)
            late.close()
        until(lambda: store.put("c") and store.get("c") == content_of("c"), "the store to recover")
        store.close()


def test_a_hung_slow_disk_leaves_the_fast_one_working(opened, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        store = opened(offload(tmp_path / "ssd", hdd=disk.path / "hdd", timeout=2 * SHORT))
        with disk.hung():
            for number in range(20):
                until(lambda number=number: store.put(f"a{number}"), "a write")
            assert until(lambda: store.get("a19"), "a read") == content_of("a19")
            assert store.failures["hdd:timeout"]
        store.close()


def test_a_frozen_neighbour_with_the_lock_holds_up_writes_but_not_reads(opened, tmp_path):
    store = opened(offload(tmp_path, timeout=SHORT))
    until(lambda: store.put("a"), "a write")
    with (tmp_path / "journal").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        assert (store.put("b"), until(lambda: store.get("a"), "a read")) == (False, content_of("a"))
        until(lambda: not store.put("b") and not store.figures["disk_writable:ssd"], "the gauge to show it")
        late = opened(offload(tmp_path, timeout=SHORT))
        assert until(lambda: late.get("a"), "a read by a store that opened meanwhile") == content_of("a")
    until(lambda: entries_in(tmp_path) == [tmp_path / store.name("a")], "the late write to be undone")


class _Slow:
    """A file whose second piece comes when the test says so."""

    def __init__(self, file, resume):
        self._file, self._resume, self.pieces = file, resume, 0
        self.read, self.fileno, self.closed = file.read, file.fileno, threading.Event()

    def readinto(self, memory):
        self.pieces += 1
        assert self.pieces == 1 or self._resume.wait(30)
        return self._file.readinto(memory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.closed.set()


def test_bytes_that_come_after_the_timeout_never_reach_the_callers_memory(opened, tmp_path, monkeypatch):
    opened(offload(tmp_path, 4 * MIB)).put("a", content_of("a", 2 * MIB))
    store, resume, memory, found = (
        opened(offload(tmp_path, 4 * MIB, timeout=SHORT)),
        threading.Event(),
        bytearray(2 * MIB),
        Future(),
    )
    until(lambda: store.where("a"), "the store to open")
    folder = store.store._tiers[0].folder
    file = _Slow(folder.open(store.name("a")), resume)
    monkeypatch.setattr(folder, "open", lambda name: file)

    store.store.read(b"a", lambda size: memoryview(memory), found.set_result)
    assert not found.result(30)
    memory[:] = bytes(2 * MIB)
    resume.set()
    assert file.closed.wait(30)
    assert not any(memory)
