"""Embeddings from an encoder to a consumer. The scripted model checks every value that it is given."""

import pytest
from vllm.v1.engine import FinishReason

from epd_connector.handoff import read_offer, read_report
from rig.scripted_cluster import Picture

CAT, DOG = Picture("cat"), Picture("dog", rows=64)
QUESTION = [11, 12, 13]
MIB = 1 << 20
SHORT = {"transfer_timeout": 0.2, "lease_timeout": 0.3}


def large(name):
    """Three of these fit in a mebibyte, and four do not."""
    return Picture(name, rows=300)


@pytest.mark.parametrize("metadata_only", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_only_the_encoder_encodes(cluster, metadata_only, tp):
    encoder, consumer = cluster.start("encoder", tp=tp), cluster.start("consumer", tp=tp)
    answer = cluster.ask(
        consumer, CAT, DOG, QUESTION, ec=cluster.encode(encoder, CAT, DOG), metadata_only=metadata_only
    )
    cluster.settle()

    assert answer.finish_reason == FinishReason.LENGTH
    assert (encoder.encoded, consumer.encoded) == (["cat", "dog"], [])
    report = read_report(answer.ec_transfer_params)
    assert (report.bytes, report.failure) == (tp * (CAT.size + DOG.size), None)
    assert encoder.ec_figures["bytes:sent"] == consumer.ec_figures["bytes:received"] == report.bytes


def test_the_encoder_answers_with_metadata_and_the_size(cluster):
    encoder = cluster.start("encoder", ec=SHORT)
    entry = cluster.encode(encoder, CAT)["cat"]
    assert entry["metadata"] == {"image_grid_thw": [1, 2, 80]}
    assert read_offer(entry).size == CAT.size


def test_a_lease_that_nobody_releases_ends(cluster):
    encoder = cluster.start("encoder", ec=SHORT)
    cluster.encode(encoder, CAT)
    cluster.settle()
    assert encoder.ec_figures["expired_leases"] == 1


def test_a_repeated_picture_crosses_the_network_once(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    for question in ([21], [22]):
        cluster.ask(consumer, question, CAT, QUESTION, CAT, [9], ec=cluster.encode(encoder, CAT), metadata_only=True)
    assert (encoder.encoded, consumer.encoded) == (["cat"], [])
    assert (consumer.ec_figures["bytes:received"], consumer.ec_figures["hits"]) == (CAT.size, 1)


def test_chunked_prefill_gets_every_item(cluster):
    encoder, consumer = cluster.start("encoder", step_tokens=24), cluster.start("consumer", step_tokens=24)
    answer = cluster.ask(consumer, CAT, DOG, CAT, QUESTION, ec=cluster.encode(encoder, CAT, DOG), metadata_only=True)
    assert (answer.finish_reason, consumer.encoded) == (FinishReason.LENGTH, [])


def test_an_item_that_left_the_store_but_not_vllms_cache_is_offered_again(cluster):
    encoder, consumer = cluster.start("encoder", ec=SHORT), cluster.start("consumer")
    cluster.encode(encoder, CAT)
    cluster.settle()
    encoder.ranks[0].ec.reset()

    cluster.ask(consumer, CAT, QUESTION, ec=cluster.encode(encoder, CAT))
    assert (encoder.encoded, consumer.encoded) == (["cat"], [])


def test_buffers_stay_within_their_size(cluster):
    encoder = cluster.start("encoder", ec={"buffer_size": MIB})
    consumer = cluster.start("consumer", ec={"buffer_size": MIB})
    for picture in map(large, "abcdefg"):
        cluster.ask(consumer, picture, QUESTION, ec=cluster.encode(encoder, picture), metadata_only=True)
        assert 0 < encoder.ec_figures["buffer_bytes"] <= MIB
        assert 0 < consumer.ec_figures["buffer_bytes"] <= MIB
    assert consumer.ec_figures["bytes:received"] == 7 * large("a").size


def test_requests_take_turns_at_a_small_buffer(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer", ec={"buffer_size": MIB}, blocks=256)
    pictures = [large(name) for name in "abcdefg"]
    offers = cluster.encode(encoder, *pictures)
    requests = [consumer.add(cluster.request(each, QUESTION, ec=offers, metadata_only=True)) for each in pictures]
    assert {cluster.finish(consumer, request).finish_reason for request in requests} == {FinishReason.LENGTH}


def test_an_encoder_full_of_leased_items_keeps_them(cluster):
    encoder, consumer = cluster.start("encoder", ec={"buffer_size": MIB}), cluster.start("consumer")
    pictures = [large(name) for name in "abcd"]
    offers = cluster.encode(encoder, *pictures)
    for picture in reversed(pictures):
        cluster.ask(consumer, picture, QUESTION, ec=offers)
    assert consumer.encoded == ["d"]
    assert consumer.ec_figures["recomputations:buffer_full"] == 1


def test_an_item_evicted_after_its_lease_is_encoded_again(cluster):
    encoder = cluster.start("encoder", ec={"buffer_size": MIB, **SHORT})
    consumer = cluster.start("consumer")
    stale = cluster.encode(encoder, large("a"))
    cluster.settle()
    cluster.encode(encoder, *map(large, "bcd"))

    answer = cluster.ask(consumer, large("a"), QUESTION, ec=stale)
    assert (consumer.encoded, read_report(answer.ec_transfer_params).failure) == (["a"], "evicted")


def test_the_consumer_encodes_when_the_encoder_has_gone(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    offers = cluster.encode(encoder, CAT)
    encoder.kill()
    answer = cluster.ask(consumer, CAT, QUESTION, ec=offers)
    assert (answer.finish_reason, consumer.encoded) == (FinishReason.LENGTH, ["cat"])
    assert consumer.ec_figures["recomputations:peer_lost"] == 1


def test_a_lost_item_without_its_media_fails_only_its_request(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    offers = cluster.encode(encoder, CAT)
    encoder.kill()
    assert cluster.ask(consumer, CAT, QUESTION, ec=offers, metadata_only=True).finish_reason == FinishReason.ERROR
    assert cluster.ask(consumer, QUESTION).finish_reason == FinishReason.LENGTH


def test_an_encoder_that_restarts_on_its_address_serves_at_once(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    cluster.ask(consumer, CAT, QUESTION, ec=cluster.encode(encoder, CAT))
    encoder.kill()
    encoder = cluster.start("encoder", port=encoder.port)
    cluster.ask(consumer, DOG, QUESTION, ec=cluster.encode(encoder, DOG))
    assert consumer.encoded == []


def test_another_fingerprint_gets_nothing(cluster):
    encoder, consumer = cluster.start("encoder", ec={"fingerprint": "old"}), cluster.start("consumer")
    cluster.ask(consumer, CAT, QUESTION, ec=cluster.encode(encoder, CAT))
    assert (consumer.encoded, consumer.ec_figures["recomputations:wrong_identity"]) == (["cat"], 1)


def test_another_key_gets_nothing(cluster, monkeypatch):
    encoder = cluster.start("encoder", ec=SHORT)
    monkeypatch.setenv("EPD_CACHE_KEY", "the key of some other cluster")
    consumer = cluster.start("consumer")
    cluster.ask(consumer, CAT, QUESTION, ec=cluster.encode(encoder, CAT))
    cluster.settle()
    assert (consumer.encoded, consumer.ec_figures["recomputations:wrong_key"]) == (["cat"], 1)
    assert (encoder.ec_figures["bytes:sent"], encoder.ec_figures["expired_leases"]) == (0, 1)


def test_embeddings_of_another_length_are_not_loaded(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    cluster.ask(consumer, Picture("cat", rows=41), QUESTION, ec=cluster.encode(encoder, CAT))
    assert consumer.ec_figures["recomputations:wrong_layout"] == 1


def test_one_identifier_for_two_lengths_fails_the_second_request(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    cluster.ask(consumer, CAT, QUESTION, ec=cluster.encode(encoder, CAT))
    assert cluster.ask(consumer, [3], Picture("cat", rows=41), QUESTION).finish_reason == FinishReason.ERROR


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        (None, "not_offered"),
        ("text", "not_offered"),
        ({"cat": 3}, "bad_parameters"),
        ({"cat": {"epd": {"lease": "x", "size": -1, "peer": []}}}, "bad_parameters"),
    ],
)
def test_parameters_of_the_wrong_type_mean_encoding_here(cluster, params, reason):
    consumer = cluster.start("consumer")
    assert cluster.ask(consumer, CAT, QUESTION, ec=params).finish_reason == FinishReason.LENGTH
    assert consumer.ec_figures[f"recomputations:{reason}"] == 1


@pytest.mark.parametrize("steps", range(5))
def test_an_abort_at_any_step_leaves_nothing(cluster, steps):
    encoder, consumer = cluster.start("encoder", step_tokens=24), cluster.start("consumer", step_tokens=24)
    offers = cluster.encode(encoder, CAT)
    for engine, request in (
        (encoder, cluster.request([1] * 80, DOG, [2] * 80, max_tokens=1)),
        (consumer, cluster.request(CAT, QUESTION, ec=offers, max_tokens=50)),
    ):
        engine.add(request)
        for _ in range(steps):
            engine.step()
        engine.abort(request)
    cluster.settle()
    assert encoder.ec_figures["expired_leases"] == 0
