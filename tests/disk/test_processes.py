"""Several processes on one folder, and processes that are killed."""

import contextlib
import fcntl
import os
import random
import signal
import subprocess
import sys

import pytest

from rig.disks import MIB, bytes_in, content_of, entries_in, offload
from rig.paths import CHECKOUT
from rig.wait import until

pytestmark = pytest.mark.full

FOR_EVER = 10**9
PYTHONPATH = os.pathsep.join(str(CHECKOUT / folder) for folder in ("tests", "connector"))


@pytest.fixture
def writer():
    with contextlib.ExitStack() as writers:

        def start(disks, prefix, count=FOR_EVER, seed="random", steps=""):
            argv = [sys.executable, "-m", "rig.disk_writer", disks.model_dump_json(), prefix, str(count), steps]
            environment = os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHONHASHSEED": seed}
            process = writers.enter_context(subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, text=True))
            writers.callback(process.kill)
            return process

        yield start


def killed_after(process, entries):
    assert all(process.stdout.readline() for _ in range(entries))
    process.kill()
    assert process.wait() == -signal.SIGKILL


def parts_in(*folders):
    return [path for folder in folders for path in entries_in(folder) if path.suffix]


def exact_bytes_in(folder):
    with (folder / "journal").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        return bytes_in(folder)


def test_after_sigkill_at_random_points_every_finished_entry_is_there_and_no_orphan(opened, writer, tmp_path):
    ssd, hdd, chance = tmp_path / "ssd", tmp_path / "hdd", random.Random(5)
    disks, finished, cut_short = offload(ssd, hdd=hdd, hdd_size=512 * MIB), [], 0
    for life in range(12):
        process = writer(disks, f"life{life}:", steps=str(chance.randint(1, 400)))
        finished += process.communicate()[0].split()
        assert process.returncode == -signal.SIGKILL
        cut_short += bool(parts_in(ssd, hdd))
        store = opened(disks)
        assert parts_in(ssd, hdd) == []
        assert all(map(store.where, finished))
        for label, folder in ("ssd", ssd), ("hdd", hdd):
            assert store.figures[f"disk_bytes:{label}"] == len(entries_in(folder)) * 102_400
        assert bytes_in(ssd) <= MIB
        store.close()
    store = opened(disks)
    assert all(store.get(key) == content_of(key) for key in finished)
    assert (store.failures, cut_short > 0) == ({}, True)


def test_eight_ranks_keep_one_cap_while_some_are_killed(opened, writer, tmp_path):
    disks = offload(tmp_path, 4 * MIB)
    survivor = opened(disks)
    writers = [writer(disks, f"rank{rank}:") for rank in range(8)]
    for process in writers:
        assert process.stdout.readline()
    for process in writers:
        for _ in range(10):
            assert process.stdout.readline()
            assert exact_bytes_in(tmp_path) <= 4 * MIB
        killed_after(process, 1)
    until(lambda: not parts_in(tmp_path), "the survivor to clear up")
    keys = survivor.fill("last", 45)
    assert {path.name for path in entries_in(tmp_path)} <= set(map(survivor.name, keys))
    assert 3 * MIB < bytes_in(tmp_path) <= 4 * MIB


def test_two_writers_of_the_same_entries_give_readers_a_whole_one_or_a_miss(opened, writer, tmp_path):
    disks = offload(tmp_path, 8 * MIB)
    reader, failing, steady = opened(disks), writer(disks, "a"), writer(disks, "a", 300)
    killed_after(failing, 50)
    for key in map(str.strip, steady.stdout):
        assert reader.get(key) in (None, content_of(key))
    assert until(lambda: reader.get("a299"), "the last entry") == content_of("a299")
    assert not {"ssd:corrupt", "ssd:internal"} & reader.failures.keys()


def test_processes_with_different_hash_seeds_name_entries_alike(writer, tmp_path):
    names = []
    for seed in "1", "2":
        assert writer(offload(tmp_path), "a", 3, seed).communicate()[0].split() == ["a0", "a1", "a2"]
        names.append({(path.name, path.stat().st_ino) for path in entries_in(tmp_path)})
    assert len(names[0]) == 3
    assert names[0] == names[1]
