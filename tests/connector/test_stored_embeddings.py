"""An encoder's own disks, shared storage and other encoders, under vLLM's scheduler."""

import contextlib
import fcntl
import os
import socket

import pytest
import safetensors.torch
import torch

from epd_connector.encoder import disk_cache
from epd_connector.encoder.disk_cache import _CODES, as_safetensors, from_safetensors
from epd_connector.encoder.receiver import as_tensor
from epd_connector.encoder.store import EncoderOutput
from epd_connector.memory.region import memory_of
from epd_connector.transport.messages import Item
from rig.disks import MIB, bytes_in, entries_in
from rig.mounts import small_disk
from rig.scripted_cluster import Image

A, B = Image("a"), Image("b")
REPORT = {"epd_report": True}
ACROSS = {"cross_encoder_cache": {"enabled": True}}


def own(folder, size=64 * MIB, **more):
    return {"offload": {"ssd": {"folder": str(folder), "size": size}, **more}}


def common(folder, size=64 * MIB, **more):
    return {"shared_storage": {"folder": str(folder), "size": size, **more}}


def deliver(cluster, encoder, *images, **options):
    """To a new consumer that has only their metadata. Its model checks every value."""
    offers, consumer = cluster.encode(encoder, *images, **options), cluster.start("pd")
    response = cluster.ask(consumer, *images, [3], metadata_only=True, ec=offers)
    assert response.ec_transfer_params["epd_report"]["bytes"] == sum(image.size for image in images)
    cluster.settle()
    consumer.kill()


def written_by_an_encoder_that_is_gone(cluster, settings, *images):
    deliver(cluster, encoder := cluster.start("encoder", ec=settings), *images)
    assert encoder.encoded == [image.identifier for image in images]
    encoder.kill()


def failures(engine):
    return {key.partition(":")[2]: count for key, count in engine.ec_figures.items() if "failures" in key and count}


@pytest.mark.parametrize("tp", [1, 2])
def test_after_a_restart_a_known_item_is_not_encoded(cluster, tmp_path, tp):
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    deliver(cluster, encoder := cluster.start("encoder", tp=tp, ec=own(tmp_path)), A, B)
    assert [rank.model.encoded for rank in encoder.ranks] == [["b"]] * tp
    assert [encoder.ec_figures[f"disk_{name}:ssd"] for name in ("hits", "misses", "writes")] == [1, 1, 1]
    assert (encoder.ec_figures["transfers:received"], failures(encoder)) == (0, {})


def test_an_item_that_was_hit_then_lost_from_memory_and_disk_is_still_delivered(cluster, tmp_path):
    """vLLM believes that its runner has the item, and will never encode it again."""
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    deliver(cluster, encoder := cluster.start("encoder", ec=own(tmp_path)), A)
    encoder.scheduler.ec_connector.reset()
    encoder.ranks[0].ec.reset()
    entries_in(tmp_path)[0].unlink()

    deliver(cluster, encoder, A)
    assert (encoder.encoded, len(entries_in(tmp_path))) == ([], 1)


def test_items_outlive_their_eviction_from_memory_and_move_between_the_disks(cluster, tmp_path):
    settings = own(tmp_path / "ssd", MIB, hdd={"folder": str(tmp_path / "hdd"), "size": 8 * MIB})
    small = {"buffer_size": MIB, "cross_encoder_cache": {"read_buffer_size": MIB}}
    encoder, images = cluster.start("encoder", ec=settings | small), [Image(f"p{n}", 400) for n in range(8)]
    for image in (*images, images[0]):
        deliver(cluster, encoder, image)
    assert encoder.encoded == [image.identifier for image in images]
    assert encoder.ec_figures["disk_hits:hdd"] == 1
    assert bytes_in(tmp_path / "ssd") <= MIB


@pytest.mark.parametrize("other", [{"fingerprint": "another"}, {}], ids=["fingerprint", "key"])
def test_an_encoder_of_another_cluster_finds_nothing(cluster, tmp_path, monkeypatch, other):
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    if not other:
        monkeypatch.setenv("EPD_CACHE_KEY", "the key of another cluster")
    encoder = cluster.start("encoder", ec=own(tmp_path) | other)
    cluster.encode(encoder, A)
    encoder.end_leases()
    assert (encoder.encoded, encoder.ec_figures["disk_misses:ssd"]) == (["a"], 1)
    assert encoder.ec_figures["disk_stale_bytes:ssd"] > A.size


@pytest.mark.parametrize("tp", [1, 2])
def test_a_consumer_is_served_from_shared_storage_when_no_encoder_offers(cluster, tmp_path, tp):
    written_by_an_encoder_that_is_gone(cluster, common(tmp_path), A)
    consumer = cluster.start("pd", tp=tp, ec=common(tmp_path, None))
    reports = [cluster.ask(consumer, one, [3], ec=REPORT).ec_transfer_params["epd_report"] for one in (A, B)]
    assert [(report["complete"], report["failure"]) for report in reports] == [(True, None), (False, "not_offered")]
    assert (consumer.encoded, consumer.ec_figures["disk_hits:shared"], failures(consumer)) == (["b"], tp, {})


def test_a_consumer_is_served_from_shared_storage_when_the_encoder_dies_after_its_offer(cluster, tmp_path):
    encoder, consumer = cluster.start("encoder", ec=common(tmp_path)), cluster.start("pd", ec=common(tmp_path, None))
    offers = cluster.encode(encoder, A)
    cluster.run_until(lambda: encoder.ec_figures["disk_writes:shared"], "the item to be published")
    encoder.kill()
    response = cluster.ask(consumer, A, [3], metadata_only=True, ec=offers)
    assert response.ec_transfer_params["epd_report"]["complete"]
    assert (consumer.ec_figures["disk_hits:shared"], failures(consumer)) == (1, {"peer_lost": 1})


@pytest.mark.parametrize(("across", "encoded"), [(ACROSS, []), ({}, ["a"])])
def test_a_second_encoder_takes_an_item_from_shared_storage_if_told_to(cluster, tmp_path, across, encoded):
    written_by_an_encoder_that_is_gone(cluster, common(tmp_path), A)
    deliver(cluster, second := cluster.start("encoder", ec=common(tmp_path) | across), A)
    assert (second.encoded, second.ec_figures["disk_writes:shared"]) == (encoded, 0)


@pytest.mark.parametrize("encrypt", [False, True])
def test_an_encoder_takes_an_item_from_the_peer_that_has_it(cluster, encrypt):
    empty, holder, asker = (cluster.start("encoder", ec=ACROSS | {"encrypt": encrypt}) for _ in range(3))
    cluster.encode(holder, A)
    cluster.until_saved(holder, A)
    offers = cluster.encode(asker, A, B, peers=[empty, holder])
    cluster.ask(cluster.start("pd", ec={"encrypt": encrypt}), A, B, [3], metadata_only=True, ec=offers)
    assert (asker.encoded, asker.ec_figures["bytes:received"]) == (["b"], A.size)
    cluster.encode(empty, B)  # so that it steps and reports
    for encoder in holder, empty:
        encoder.end_leases()
    cluster.settle()
    assert [failures(each) for each in (empty, holder, asker)] == [{}] * 3
    assert (empty.ec_figures["transfers:sent"], holder.ec_figures["transfers:sent"]) == (0, 1)


def test_a_peer_serves_from_its_own_disk(cluster, tmp_path):
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    holder, asker = cluster.start("encoder", ec=own(tmp_path) | ACROSS), cluster.start("encoder", ec=ACROSS)
    deliver(cluster, asker, A, peers=[holder])
    assert asker.encoded == holder.encoded == []


def test_a_silent_peer_delays_one_item_and_is_then_passed_over(cluster, monkeypatch):
    monkeypatch.setattr("epd_connector.encoder.receiver.PEER_TIMEOUT", 0.2)
    silent, asker = cluster.start("encoder"), cluster.start("encoder", ec=ACROSS)
    silent.kill()
    with socket.create_server((os.environ["VLLM_HOST_IP"], silent.port + 1)):
        deliver(cluster, asker, A, B, peers=[silent])
    assert (asker.encoded, failures(asker)) == (["a", "b"], {"timeout": 1})


@pytest.mark.parametrize("params", [{"epd_peers": 7}, {"epd_peers": [{"host": "a b"}]}, "text"])
def test_malformed_peers_are_ignored(cluster, params):
    encoder = cluster.start("encoder", ec=ACROSS)
    assert "a" in cluster.ask(encoder, A, max_tokens=1, ec=params).ec_transfer_params
    encoder.end_leases()


@pytest.mark.parametrize("bound", [{"max_pending_items": 2}, {"max_pending_size": 2 * A.size}])
def test_publishing_past_a_bound_is_skipped_and_counted_while_requests_go_on(cluster, tmp_path, bound):
    encoder = cluster.start("encoder", ec=common(tmp_path, timeout=60.0) | {"cross_encoder_cache": bound})
    images, consumer = [Image(f"p{number}") for number in range(4)], cluster.start("pd")
    with (tmp_path / "journal").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        cluster.ask(consumer, *images, [3], metadata_only=True, ec=cluster.encode(encoder, *images))
    cluster.settle()
    assert (failures(encoder), len(entries_in(tmp_path))) == ({"shared:backlog": 2}, 2)


def test_an_item_larger_than_the_read_buffer_is_encoded_again_and_counted(cluster, tmp_path):
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    encoder = cluster.start("encoder", ec=own(tmp_path) | {"cross_encoder_cache": {"read_buffer_size": A.size - 1}})
    deliver(cluster, encoder, A)
    assert (encoder.encoded, failures(encoder)) == (["a"], {"too_large": 1})


def test_a_burst_of_known_items_takes_turns_at_the_read_buffer_and_aborts_free_it(cluster, tmp_path):
    images = [Image(f"p{number}") for number in range(4)]
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), *images)
    encoder = cluster.start("encoder", ec=own(tmp_path) | {"cross_encoder_cache": {"read_buffer_size": A.size}})
    aborted, *others = (encoder.add(cluster.request(image, max_tokens=1)) for image in images)
    encoder.step()
    encoder.abort(aborted)
    assert all(cluster.finish(encoder, request).ec_transfer_params for request in others)
    assert (encoder.encoded, failures(encoder)) == ([], {})
    encoder.end_leases()


def test_a_stored_item_of_another_length_is_not_used(cluster, tmp_path):
    written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    deliver(cluster, encoder := cluster.start("encoder", ec=own(tmp_path)), A._replace(rows=30))
    assert encoder.encoded == ["a"]


def test_a_sealed_entry_that_holds_no_embeddings_is_a_miss_and_is_replaced(cluster, tmp_path, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr(disk_cache, "as_safetensors", lambda output: [output.memory])
        written_by_an_encoder_that_is_gone(cluster, own(tmp_path), A)
    deliver(cluster, encoder := cluster.start("encoder", ec=own(tmp_path)), A)
    assert (encoder.encoded, failures(encoder)) == (["a"], {"ssd:corrupt": 1})
    encoder.kill()
    deliver(cluster, encoder := cluster.start("encoder", ec=own(tmp_path)), A)
    assert encoder.encoded == []


@pytest.mark.parametrize("fault", ["corrupt", "timeout"])
def test_a_failing_disk_costs_an_encoder_and_a_consumer_a_miss(cluster, tmp_path, fault):
    with small_disk(tmp_path / "disk") as disk, contextlib.ExitStack() as failing:
        written_by_an_encoder_that_is_gone(cluster, own(disk.path / "own") | common(disk.path / "all"), A)
        encoder = cluster.start("encoder", ec=own(disk.path / "own", timeout=0.5))
        consumer = cluster.start("pd", ec=common(disk.path / "all", None, timeout=0.5))
        if fault == "timeout":
            failing.enter_context(disk.hung())
        else:
            for path in disk.path.glob("*/*-*"):
                path.write_bytes(path.read_bytes()[:-16] + bytes(16))
        deliver(cluster, encoder, A)
        cluster.ask(consumer, A, [3])
        assert encoder.encoded == consumer.encoded == ["a"]
        assert (f"ssd:{fault}" in failures(encoder), failures(consumer)) == (True, {f"shared:{fault}": 1})


@pytest.mark.parametrize(
    ("role", "settings", "words"),
    [
        ("pd", own("/x"), "are for an ec_producer"),
        ("encoder", {"offload": {}}, "needs ssd, hdd or both"),
        ("encoder", common("/x", None), "shared_storage.size"),
        ("encoder", own("relative"), "offload.ssd.folder"),
        ("encoder", own("/x", hdd={"folder": "/x/", "size": MIB}), "different folders"),
    ],
)
def test_bad_settings_stop_an_engine_at_start_up(synchronous_cluster, role, settings, words):
    with pytest.raises(ValueError, match=words):
        synchronous_cluster.start(role, ec=settings)


@pytest.mark.parametrize("name", _CODES)
def test_an_entry_is_a_file_that_safetensors_reads(name):
    values = torch.arange(24).view(4, 6).to(getattr(torch, name))
    file = b"".join(as_safetensors(EncoderOutput(Item(4, 6, name), memory_of(values))))
    for read in (
        safetensors.torch.load(file)["embeddings"],
        as_tensor(from_safetensors(memoryview(bytearray(file)))),
    ):
        assert (read.dtype, read.float().tolist()) == (values.dtype, values.float().tolist())
