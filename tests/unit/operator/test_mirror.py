import json

import pytest

from epd_operator.controller.loop.mirror import Mirror
from epd_operator.controller.loop.queue import Key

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
def mirror(told):
    return Mirror(told.append)


def versions(mirror, key=QWEN):
    return [int(each["metadata"]["resourceVersion"]) for each in mirror.of(key)]


def test_what_was_deleted_while_nobody_watched_is_noticed(mirror, told):
    mirror.listed("Service", None, [text(1)], "1")
    told.clear()
    mirror.listed("Service", "other", [], "9")
    assert (versions(mirror), told) == ([1], [])
    mirror.listed("Service", None, [], "9")
    assert (versions(mirror), told) == ([], [QWEN])


def test_a_write_is_seen_at_once_and_the_watch_cannot_undo_it(mirror, told):
    mirror.written(QWEN, service(5))
    mirror.changed("Service", None, text(3), is_gone=True)
    mirror.changed("Service", None, text(5))
    assert (versions(mirror), told) == ([5], [])


def test_the_answer_to_a_write_cannot_bring_back_what_has_been_deleted_since(mirror):
    mirror.changed("Service", None, text(6), is_gone=True)
    mirror.written(QWEN, service(5))
    assert versions(mirror) == []


def test_a_changed_label_concerns_both_clusters(mirror, told):
    mirror.changed("Service", None, text(1))
    mirror.changed("Service", None, text(2, "other"))
    assert (versions(mirror), versions(mirror, Key("ns", "other"))) == ([], [2])
    assert told[1:] == [QWEN, Key("ns", "other")]
