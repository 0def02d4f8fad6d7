import pytest

from epd_operator.controller.cache import Cache
from epd_operator.controller.queue import Key

QWEN = Key("ns", "qwen")


def service(version, cluster="qwen"):
    metadata = {"name": "a", "namespace": "ns", "resourceVersion": str(version), "labels": {"epd.dev/cluster": cluster}}
    return {"kind": "Service", "metadata": metadata}


@pytest.fixture
def told():
    return []


@pytest.fixture
def cache(told):
    return Cache(told.append)


def versions(cache, key=QWEN):
    return [int(each["metadata"]["resourceVersion"]) for each in cache.of(key)]


def test_what_was_deleted_while_nobody_watched_is_noticed(cache, told):
    cache.observe(service(1))
    told.clear()
    cache.retain("Service", "other", {}, 9)
    cache.retain("Service", None, {("ns", "a"): 1}, 9)
    assert (versions(cache), told) == ([1], [])
    cache.retain("Service", None, {}, 9)
    assert (versions(cache), told) == ([], [QWEN])


def test_a_write_is_seen_at_once_and_the_watch_cannot_undo_it(cache, told):
    cache.written(service(5))
    cache.observe(service(3), is_deleted=True)
    cache.observe(service(5))
    assert (versions(cache), told) == ([5], [])


def test_the_response_to_a_write_cannot_bring_back_what_has_been_deleted_since(cache):
    cache.observe(service(6), is_deleted=True)
    cache.written(service(5))
    assert versions(cache) == []


def test_a_changed_label_concerns_both_clusters(cache, told):
    cache.observe(service(1))
    cache.observe(service(2, "other"))
    assert (versions(cache), versions(cache, Key("ns", "other"))) == ([], [2])
    assert told[1:] == [QWEN, Key("ns", "other")]


def test_a_sweep_keeps_what_was_made_after_its_list(cache):
    cache.observe(service(10))
    assert cache.retain("Service", None, {}, 9) == []
    assert versions(cache) == [10]


def test_the_response_to_a_write_cannot_bring_back_what_a_sweep_found_missing(cache):
    cache.retain("Service", None, {}, 9)
    cache.written(service(5))
    assert versions(cache) == []


def test_an_object_with_an_empty_label_counts_as_received_and_concerns_no_cluster(cache, told):
    cache.observe(service(1, ""))
    assert (cache.version_of("Service", ("ns", "a")), told) == (1, [])
