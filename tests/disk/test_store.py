"""What the store keeps, where, and for how long."""

import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from epd_connector.disk import workers
from epd_connector.disk.index import Index
from epd_connector.disk.workers import Task, Workers
from rig.disks import ENTRY, MIB, bytes_in, content_of, entries_in, offload, shared
from rig.wait import until


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, 2 * MIB + 17])
def test_an_entry_comes_back_whole_after_a_restart(opened, tmp_path, size):
    first, content = opened(offload(tmp_path, 4 * MIB)), content_of("a", size)
    assert first.get("a") is None
    assert first.put("a", content)
    first.close()

    second = opened(offload(tmp_path, 4 * MIB))
    assert second.get("a") == content
    assert (first.figures["disk_misses:ssd"], second.figures["disk_hits:ssd"]) == (1, 1)


def test_names_and_files_reveal_nothing_and_stay_in_the_folder(opened, tmp_path):
    store, keys = opened(offload(tmp_path / "cache")), ["../../escape", "/etc/passwd", "a\0b", "secret" * 200]
    for key in keys:
        assert store.put(key, b"secret" * 1000)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert [len(path.name) for path in entries_in(tmp_path / "cache")] == [41] * len(keys)
    files = [path.read_bytes() for path in entries_in(tmp_path / "cache")]
    assert len({file[-100:] for file in files}) == len(keys)
    assert not any(b"secret" in path.name.encode() + path.read_bytes() for path in (tmp_path / "cache").iterdir())


def test_ten_times_the_cap_stays_under_it_and_entries_in_use_survive(opened, tmp_path):
    store = opened(offload(tmp_path))
    store.fill("in use", 2)
    assert all(store.store.pin(key) for key in (b"in use0", b"in use1", b"in use1"))
    store.store.unpin(b"in use1")
    for number in range(100):
        assert store.put(f"other{number}")
        assert bytes_in(tmp_path) <= MIB
    assert store.where("in use0") == store.where("in use1") == store.where("other99") == ["ssd"]
    assert store.figures["disk_bytes:ssd"] == len(entries_in(tmp_path)) * 102_400 > 0.8 * MIB
    assert store.figures["disk_evictions:ssd"] == 102 - len(entries_in(tmp_path))

    store.store.unpin(b"in use0")
    store.fill("more", 10)
    assert (store.where("in use0"), store.get("in use1")) == ([], content_of("in use1"))


def test_a_write_that_pins_leave_no_room_for_is_skipped(opened, tmp_path):
    store = opened(offload(tmp_path))
    assert all(store.store.pin(key.encode()) for key in store.fill("a", 10))
    assert not store.put("b")
    assert not store.put("huge", bytes(MIB))
    assert store.failures == {"ssd:all_pinned": 1, "ssd:too_large": 1}
    assert len(entries_in(tmp_path)) == 10


def test_old_entries_move_down_hits_move_up_and_the_oldest_leave(opened, tmp_path):
    ssd, hdd = tmp_path / "ssd", tmp_path / "hdd"
    store = opened(offload(ssd, hdd=hdd))
    keys = store.fill("a", 25)
    assert [store.where(key) for key in keys] == [["hdd"]] * 16 + [["ssd"]] * 9

    assert store.get("a0") == content_of("a0")
    until(lambda: store.where("a0") == ["ssd"] and not (hdd / store.name("a0")).exists(), "the hit to move up")
    assert [store.figures[name] for name in ("disk_hits:hdd", "disk_misses:ssd", "disk_hits:ssd")] == [1, 1, 0]

    store.fill("b", 12)
    assert (store.where("a1"), store.get("a0")) == ([], content_of("a0"))
    store.store.drain()
    assert (bytes_in(ssd) <= MIB, bytes_in(hdd) <= 2 * MIB, store.failures) == (True, True, {})


def test_the_order_of_use_outlives_a_restart(opened, tmp_path):
    first = opened(offload(tmp_path))
    first.fill("a", 10)
    newest = max(path.stat().st_mtime_ns for path in entries_in(tmp_path))
    used = tmp_path / first.name("a0")
    until(lambda: first.get("a0") and used.stat().st_mtime_ns > newest, "the use to reach the disk")
    first.close()

    second = opened(offload(tmp_path))
    second.fill("b", 8)
    assert second.where("a0") == ["ssd"]


@pytest.mark.parametrize("other", [{"key": "another key of another cluster"}, {"identity": {"weights": "newer"}}])
def test_another_namespace_misses_counts_towards_the_cap_and_leaves_first(opened, tmp_path, other):
    disks = offload(tmp_path / "ssd", hdd=tmp_path / "hdd")
    with_ours = opened(disks)
    ours = with_ours.fill("ours", 4)
    with_ours.close()
    with_theirs = opened(disks, **other)
    assert (with_theirs.get("ours0"), with_theirs.figures["disk_misses:ssd"]) == (None, 1)
    with_theirs.fill("theirs", 4)
    with_theirs.close()

    store = opened(disks)
    assert (store.figures["disk_bytes:ssd"], store.figures["disk_stale_bytes:ssd"]) == (8 * 102_400, 4 * 102_400)
    ours += store.fill("new", 6)
    assert {path.name for path in entries_in(tmp_path / "ssd")} == set(map(store.name, ours))
    assert (entries_in(tmp_path / "hdd"), store.figures["disk_stale_bytes:ssd"]) == ([], 0)


def test_a_lowered_cap_holds_from_the_start_and_other_files_are_left_alone(opened, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = opened(offload(tmp_path, 4 * MIB))
    first.fill("a", 30)
    first.close()
    assert opened(offload(tmp_path)).where("a29") == ["ssd"]
    assert bytes_in(tmp_path) <= MIB
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_reader_finds_an_entry_at_once_and_its_use_keeps_it(opened, tmp_path):
    reader, writer = opened(shared(tmp_path / "new")), opened(shared(tmp_path / "new", MIB))
    assert reader.get("a0") is None
    writer.fill("a", 9)
    assert reader.get("a0") == content_of("a0")
    index = writer.store._tiers[0].index
    until(lambda: writer.name("a0") not in index.oldest(1), "the writer to hear of the use")
    writer.fill("b", 5)
    assert (reader.get("a0"), reader.get("a1"), reader.failures) == (content_of("a0"), None, {})


def test_a_pin_outlasts_the_writes_of_another_rank(opened, tmp_path):
    pinning, writing = opened(offload(tmp_path)), opened(offload(tmp_path))
    assert (pinning.put("pinned"), pinning.store.pin(b"pinned")) == (True, True)
    index = writing.store._tiers[0].index
    for turn in range(8):
        writing.fill(f"turn{turn}:", 4)
        until(lambda: pinning.name("pinned") in list(index.oldest(MIB))[-4:], "the pin to be renewed")
    assert pinning.get("pinned") == content_of("pinned")


def test_others_write_while_a_store_lists_the_folder_and_it_counts_their_files(opened, tmp_path, monkeypatch):
    writer, replace = opened(offload(tmp_path)), Index.replace
    writer.fill("before", 9)

    def replace_late(index, files):
        writer.fill("meanwhile", 3)
        replace(index, files)

    monkeypatch.setattr(Index, "replace", replace_late)
    store = opened(offload(tmp_path))
    assert (store.where("meanwhile2"), store.where("before0")) == (["ssd"], [])
    assert store.figures["disk_bytes:ssd"] == len(entries_in(tmp_path)) * 102_400


def test_the_folder_is_open_to_the_group_and_to_nobody_else(opened, tmp_path):
    opened(offload(tmp_path / "ssd")).put("a")
    assert [path.stat().st_mode & 0o7777 for path in sorted(tmp_path.rglob("*"))] == [0o2770, 0o660, 0o660]


def test_a_store_that_fell_behind_the_journal_lists_the_folder_again(opened, tmp_path):
    slow, fast = opened(offload(tmp_path)), opened(offload(tmp_path))
    with slow.store._tiers[0].folder._lock:
        keys = fast.fill("a", 100)
    assert slow.put("b")
    assert (slow.where(keys[0]), slow.get(keys[-1]), bytes_in(tmp_path) <= MIB) == ([], content_of(keys[-1]), True)


def test_any_calls_give_the_last_bytes_or_a_miss_and_keep_both_caps(opened, tmp_path_factory):
    calls = st.tuples(st.sampled_from(["put", "put", "get", "pin", "restart"]), st.integers(0, 1), st.integers(0, 12))

    @settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(calls, min_size=30, max_size=60))
    def check(script):
        folder = tmp_path_factory.mktemp("calls")
        disks = offload(folder / "ssd", hdd=folder / "hdd", hdd_size=MIB)
        stores = [opened(disks), opened(disks)]
        for call, who, number in script:
            store, content = stores[who], content_of(number, ENTRY // 3 * number)
            if call == "put":
                store.put(str(number), content)
            elif call == "get":
                assert store.get(str(number)) in (None, content)
            elif call == "pin":
                store.store.pin(str(number).encode())
            else:
                store.close()
                stores[who] = opened(disks)
            store.store.drain()
            assert max(bytes_in(folder / "ssd"), bytes_in(folder / "hdd")) <= MIB
        for store in stores:
            store.close()
            assert not any("internal" in failure or "corrupt" in failure for failure in store.failures)

    check()


def test_reads_go_before_writes_and_the_queue_has_a_bound(monkeypatch):
    monkeypatch.setattr(workers, "THREADS", 1)
    monkeypatch.setattr(workers, "MAX_WAITING", 2)
    pool, started, release, ended = Workers(60), threading.Event(), threading.Event(), []

    def submit(name, work=lambda task: None):
        task = Task(work, lambda error: ended.append(f"{name} {error.fault}" if error else name), float("inf"))
        pool.submit(task, write=name.startswith("write"))

    submit("write 0", lambda task: (started.set(), release.wait(30)))
    assert started.wait(30)
    for name in "write 1", "write 2", "write 3", "read":
        submit(name)
    release.set()
    until(lambda: len(ended) == 5, "every call to end")
    pool.close()
    assert ended == ["write 3 backlog", "write 0", "read", "write 1", "write 2"]
