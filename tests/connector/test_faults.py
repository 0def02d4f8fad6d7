"""What can go wrong between two engines, tried on both connectors. The consumer must do the work again, and say why."""

import contextlib
import random
import socket
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from epd_connector.contracts.handoff import read_offer, read_report, read_ticket
from epd_connector.transport import handshake
from rig.relay import Relay, rerouted
from rig.scripted_cluster import Image

SHORT = {"transfer_timeout": 0.3, "lease_timeout": 0.4}
MID_PAGE = 20_001
"""Bytes into a link: past its handshakes, and inside an item or a page."""


class Embeddings:
    roles, key = ("encoder", "consumer"), "ec"

    def parts(self, number):
        return Image(f"image {number}"), [11, 12]

    def produce(self, cluster, engine, number):
        return cluster.encode(engine, self.parts(number)[0])

    def peer(self, params):
        return next(filter(None, map(read_offer, params.values()))).peer

    def did_the_work(self, engine, request):
        return request.mm_features[0].identifier in engine.encoded


class Pages:
    roles, key = ("prefill", "decode"), "kv"

    def parts(self, number):
        return ([number + 100] * 70,)

    def produce(self, cluster, engine, number):
        return cluster.prefill(engine, *self.parts(number))

    def peer(self, params):
        return read_ticket(params).peers[0]

    def did_the_work(self, engine, request):
        return engine.prompt_tokens_run[request.request_id] > 1


class Pair:
    """A producer and a consumer of one cache."""

    def __init__(self, cluster, cache):
        self.cluster, self.cache, self._count = cluster, cache, 0

    def start(self, both=(), producer=(), consumer=(), tp=1):
        self.producer = self.start_producer(**dict(both), **dict(producer))
        self.consumer = self.cluster.start(self.cache.roles[1], tp=tp, **{self.cache.key: dict(both) | dict(consumer)})

    def start_producer(self, port=None, **settings):
        return self.cluster.start(self.cache.roles[0], port=port, **{self.cache.key: settings})

    def produce(self, producer=None):
        self._count += 1
        return self.cache.produce(self.cluster, producer or self.producer, self._count)

    def relay(self, params, *fault):
        return Relay(self.cache.peer(params), *fault)

    def send(self, params, **options):
        """The request for what was produced last."""
        request = self.cluster.request(*self.cache.parts(self._count), **{self.cache.key: params}, **options)
        return self.consumer.add(request)

    def failure(self, request):
        """Waits for the right response. The report, the metric and the model must agree on who did the work."""
        response = self.cluster.finish(self.consumer, request)
        assert response.finish_reason == FinishReason.LENGTH
        failure = read_report(getattr(response, f"{self.cache.key}_transfer_params")).failure
        assert self.cache.did_the_work(self.consumer, request) == bool(failure)
        figures = getattr(self.consumer, f"{self.cache.key}_figures")
        counted = (f"failures:{failure}", f"recomputations:{failure}") if failure else ("transfer_seconds:received",)
        assert all(figures[name] > 0 for name in counted)
        return failure

    def transfer(self, params=None):
        return self.failure(self.send(params or self.produce()))

    def until_struck(self, relay):
        self.cluster.run_until(relay.struck.is_set, "the transfer to be under way")


@pytest.fixture(params=[Embeddings(), Pages()], ids=["embeddings", "pages"])
def pair(request, cluster):
    return Pair(cluster, request.param)


ENCRYPTED_OR_NOT = pytest.mark.parametrize("both", [{}, {"encrypt": True}], ids=["plain", "encrypted"])


@ENCRYPTED_OR_NOT
def test_both_caches_move_over_ipv6(pair, monkeypatch, both):
    monkeypatch.setenv("VLLM_HOST_IP", "::1")
    pair.start(both)
    params = pair.produce()
    assert (pair.cache.peer(params).host, pair.transfer(params)) == ("::1", None)


def test_a_producer_killed_before_the_transfer(pair):
    pair.start()
    params = pair.produce()
    pair.producer.kill()
    assert pair.transfer(params) == "peer_lost"


@ENCRYPTED_OR_NOT
@pytest.mark.parametrize("ending", ["close", "reset"])
def test_a_connection_cut_mid_page(pair, ending, both):
    pair.start(both)
    with pair.relay(params := pair.produce(), ending, MID_PAGE) as relay:
        assert pair.transfer(relay.reroute(params)) == "peer_lost"
    assert pair.transfer() is None


def test_a_producer_killed_during_the_transfer(pair):
    pair.start()
    with pair.relay(params := pair.produce(), "freeze", MID_PAGE) as relay:
        request = pair.send(relay.reroute(params))
        pair.until_struck(relay)
        pair.producer.kill()
        relay.cut()
        assert pair.failure(request) == "peer_lost"


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_producer_lost_after_the_transfer_is_not_missed(pair, fate):
    pair.start()
    request = pair.send(pair.produce(), max_tokens=20)
    pair.cluster.run_until(lambda: request.num_output_tokens, "the first token")
    if fate == "killed":
        pair.producer.kill()
    pair.producer.alive = False
    assert pair.failure(request) is None
    pair.producer.alive = fate == "frozen"


@ENCRYPTED_OR_NOT
@pytest.mark.parametrize("after", [0, 200, MID_PAGE], ids=["before", "in the handshake", "during"])
def test_a_frozen_producer(pair, after, both):
    pair.start(both, consumer=SHORT)
    with pair.relay(params := pair.produce(), "freeze", after) as relay:
        assert pair.transfer(relay.reroute(params)) == "timeout"


def test_a_frozen_producer_holds_up_no_other(pair):
    pair.start()
    healthy = pair.start_producer()
    with pair.relay(params := pair.produce(), "freeze", 0) as relay:
        stuck = [pair.send(relay.reroute(params))]
        stuck += [pair.send(relay.reroute(pair.produce())) for _ in range(19)]
        assert pair.transfer(pair.produce(healthy)) is None
        assert not any(request.is_finished() for request in stuck)
        relay.thaw.set()
        assert {pair.failure(request) for request in stuck} == {None}


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_producer_gets_all_back_from_a_lost_consumer(pair, when, fate):
    pair.start(producer={"transfer_timeout": 0.5, "lease_timeout": 1.0})
    with pair.relay(params := pair.produce(), "freeze", MID_PAGE) as relay:
        if when == "during":
            pair.send(relay.reroute(params))
            pair.until_struck(relay)
        if fate == "killed":
            pair.consumer.kill()
        else:
            pair.consumer.freeze()
        pair.cluster.assert_nothing_held()
    assert getattr(pair.producer, f"{pair.cache.key}_figures")["expired_leases"] == 1


@ENCRYPTED_OR_NOT
def test_a_producer_restarted_on_its_address_serves_at_once(pair, both):
    pair.start(both)
    assert pair.transfer() is None
    stale = pair.produce()
    pair.producer.kill()
    pair.producer = pair.start_producer(pair.producer.port, **both)
    assert pair.transfer(stale) in ("evicted", "lease_ended")
    assert pair.transfer() is None


def test_one_rank_that_fails_makes_every_rank_start_again(pair):
    pair.start(tp=2)
    with pair.relay(params := pair.produce(), "close", MID_PAGE) as relay:
        relay.spare_links = 1
        assert pair.transfer(relay.reroute(params)) == "peer_lost"


@pytest.mark.parametrize("ending", ["arrives late", "never arrives"])
def test_an_abort_mid_transfer_gives_no_memory_away_until_the_bytes_stop(pair, ending):
    """Meanwhile another request takes every free block, and the model checks them at each of its steps."""
    pair.start()
    with pair.relay(params := pair.produce(), "freeze", MID_PAGE) as relay:
        aborted = pair.send(relay.reroute(params))
        pair.until_struck(relay)
        pair.consumer.abort(aborted)
        others = [pair.consumer.add(pair.cluster.request([token] * 600, max_tokens=75)) for token in (1, 2, 3)]
        pair.cluster.run_until(lambda: all(other.num_output_tokens for other in others), "the others to run")
        assert pair.cache.key == "ec" or aborted.request_id in pair.consumer.scheduler.requests
        relay.thaw.set() if ending == "arrives late" else relay.cut()
        assert {pair.cluster.finish(pair.consumer, other).finish_reason for other in others} == {FinishReason.LENGTH}
    assert aborted.status == RequestStatus.FINISHED_ABORTED


def test_bytes_that_arrive_after_a_timeout_land_nowhere(pair):
    pair.start(consumer=SHORT)
    with pair.relay(params := pair.produce(), "freeze", MID_PAGE) as relay:
        assert pair.transfer(relay.reroute(params)) == "timeout"
        pair.cluster.ask(pair.consumer, [1] * 1000)
        pair.cluster.ask(pair.consumer, [2] * 1000)
        pages = pair.consumer.ranks[0].model.pages
        before = {name: view.clone() for name, view in pages.items()}
        relay.thaw.set()
        pair.cluster.run_until(relay.drained.is_set, "the late bytes to be sent")
    assert all(view.equal(before[name]) for name, view in pages.items())


def test_another_key(pair, monkeypatch):
    pair.start(producer=SHORT)
    monkeypatch.setenv("EPD_CACHE_KEY", "the key of some other cluster")
    pair.producer = pair.start_producer(**SHORT)
    assert pair.transfer() == "wrong_key"
    pair.cluster.settle()
    figures = getattr(pair.producer, f"{pair.cache.key}_figures")
    assert (figures["bytes:sent"], figures["expired_leases"]) == (0, 1)


@pytest.mark.parametrize("side", ["producer", "consumer"])
@pytest.mark.parametrize("setting", [{"fingerprint": "old"}, {"encrypt": True}], ids=["fingerprint", "encrypt"])
def test_another_identity(pair, side, setting):
    pair.start(**{side: setting})
    assert pair.transfer() == "wrong_identity"


def test_another_wire_version(pair):
    pair.start()
    with pair.relay(params := pair.produce(), "flip", handshake._PREAMBLE.size - 1) as relay:
        assert pair.transfer(relay.reroute(params)) == "wrong_version"


@pytest.mark.parametrize("encrypt", [False, True])
def test_encryption_hides_the_bytes(pair, encrypt):
    pair.start({"encrypt": encrypt})
    with pair.relay(params := pair.produce()) as relay:
        assert pair.transfer(relay.reroute(params)) is None
    model = pair.producer.ranks[0].model
    sample = [*model.encoder_outputs.values(), *(view[1, 0] for view in model.pages.values())][0][0].numpy().tobytes()
    assert any(sample)
    assert (sample in relay.seen) != encrypt


def test_encryption_notices_one_changed_bit(pair):
    pair.start({"encrypt": True})
    with pair.relay(params := pair.produce(), "flip", MID_PAGE) as relay:
        assert pair.transfer(relay.reroute(params)) == "bad_message"


JUNK = {
    "truncated": b"EP",
    "oversized": b"\xff" * 3_000_000,
    "random": random.Random(0).randbytes(100_000),
}


@ENCRYPTED_OR_NOT
def test_junk_on_a_producers_ports_harms_nothing(pair, both):
    pair.start(both)
    peer = pair.cache.peer(params := pair.produce())
    for junk in JUNK.values():
        for port in peer.control, peer.data:
            with socket.create_connection((peer.host, port)) as connection, contextlib.suppress(ConnectionError):
                connection.sendall(junk)
    assert pair.transfer(params) is None


@pytest.mark.parametrize("junk", JUNK)
def test_junk_in_place_of_a_producer_harms_nothing(pair, junk):
    def respond():
        with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
            connection.sendall(JUNK[junk])

    pair.start()
    peer = pair.cache.peer(params := pair.produce())
    with socket.create_server((peer.host, 0)) as listener:
        threading.Thread(target=respond, daemon=True).start()
        failure = pair.transfer(rerouted(params, peer, listener.getsockname()[1]))
    assert failure == ("peer_lost" if junk == "truncated" else "bad_message")


# Text has no letters of a host name, so no value can send an engine to another address.
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(" é\0/", max_size=600),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["epd", "peer", "x"]), inner),
    max_leaves=5,
)


def spoil(data, value):
    """The same JSON, with one value at any depth replaced."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    keys = [key for key in keys if key not in ("control", "data")]
    if not keys or not data.draw(st.integers(0, 5)):
        return data.draw(ANY_JSON)
    key, copy = data.draw(st.sampled_from(keys)), value.copy()
    copy[key] = spoil(data, value[key])
    return copy


def test_parameters_with_any_value_of_the_wrong_type_still_give_the_right_response(pair):
    @settings(derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        request = pair.send(spoil(data, pair.produce()))
        assert pair.cluster.finish(pair.consumer, request).finish_reason == FinishReason.LENGTH
        pair.cluster.run_until(lambda: pair.producer.end_leases() or pair.producer.idle, "the lease to end")

    pair.start()
    check()


def test_shutting_down_mid_transfer_ends_every_thread_and_is_done_once(pair):
    earlier = set(threading.enumerate())
    pair.start()
    with pair.relay(params := pair.produce(), "freeze", MID_PAGE) as relay:
        pair.send(relay.reroute(params))
        pair.until_struck(relay)
        for engine in pair.consumer, pair.producer:
            engine.kill()
            engine.kill()
        ours = [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("epd-")]
        assert ours == []
