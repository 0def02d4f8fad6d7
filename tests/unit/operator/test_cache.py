import json

import pytest

from epd_operator.controller.cache import Cache
from epd_operator.controller.queue import Key

QWEN = Key("ns", "qwen")


def service(version, cluster="qwen"):
    metadata = {"name": "a", "namespace": "ns", "resourceVersion": str(version), "labels": {"epd.dev/cluster": cluster}}
    return {"kind": "Service", "metadata": metadata}


def text(*args):
    return json.dumps(service(*args)).encode()


@pytest.fixture
def told():
    return []


@pytest.fixture
def cache(told):
    return Cache(told.append)


def versions(cache, key=QWEN):
    return [int(each["metadata"]["resourceVersion"]) for each in cache.of(key)]


def test_what_was_deleted_while_nobody_watched_is_noticed(cache, told):
    cache.listed("Service", None, [text(1)], "1")
    told.clear()
    cache.listed("Service", "other", [], "9")
    assert (versions(cache), told) == ([1], [])
    cache.listed("Service", None, [], "9")
    assert (versions(cache), told) == ([], [QWEN])


def test_a_write_is_seen_at_once_and_the_watch_cannot_undo_it(cache, told):
    cache.written(QWEN, service(5))
    cache.changed("Service", None, text(3), is_gone=True)
    cache.changed("Service", None, text(5))
    assert (versions(cache), told) == ([5], [])


def test_the_answer_to_a_write_cannot_bring_back_what_has_been_deleted_since(cache):
    cache.changed("Service", None, text(6), is_gone=True)
    cache.written(QWEN, service(5))
    assert versions(cache) == []


def test_a_changed_label_concerns_both_clusters(cache, told):
    cache.changed("Service", None, text(1))
    cache.changed("Service", None, text(2, "other"))
    assert (versions(cache), versions(cache, Key("ns", "other"))) == ([], [2])
    assert told[1:] == [QWEN, Key("ns", "other")]
