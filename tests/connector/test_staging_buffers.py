"""Staging buffers, which every transfer on an accelerator needs and of which a rank has few."""

import threading
from contextlib import ExitStack
from unittest import mock

import pytest

from epd_connector.contracts.handoff import read_report
from epd_connector.contracts.ranks import MAX_STAGING_BUFFERS, MAX_TRANSFERS_PER_ENGINE
from epd_connector.memory import region
from epd_connector.transport.link import Link
from rig.relay import Relay

MID_PAGE = 20_000


@pytest.fixture(autouse=True)
def staged(monkeypatch):
    monkeypatch.setattr(region, "SHORTEST_RUN", 1 << 60)


def copier_of(engine):
    connector = engine.ranks[0].kv.kv_connector
    return (connector._sender or connector._receiver).copier


def buffers_in_use(engine):
    return MAX_STAGING_BUFFERS - copier_of(engine)._free.qsize()


def send(cluster, prefill, decode, token, reroute=lambda ticket: ticket):
    return decode.add(cluster.request([token] * 70, kv=reroute(cluster.prefill(prefill, [token] * 70))))


def failure(cluster, decode, request):
    return read_report(cluster.finish(decode, request).kv_transfer_params).failure


def test_a_frozen_prefill_engine_leaves_staging_buffers_for_another(cluster):
    frozen, healthy, decode = cluster.start("prefill", tp=2), cluster.start("prefill"), cluster.start("decode")
    with ExitStack() as relays:
        first, second = (
            relays.enter_context(Relay(peer, "freeze", MID_PAGE)) for peer in frozen.scheduler.connector._prefill.peers
        )
        stuck = [send(cluster, frozen, decode, n, lambda one: first.reroute(second.reroute(one))) for n in range(8)]
        cluster.run_until(
            lambda: buffers_in_use(decode) >= MAX_TRANSFERS_PER_ENGINE, "the frozen transfers to hold staging buffers"
        )
        assert failure(cluster, decode, send(cluster, healthy, decode, 99)) is None
        assert not any(request.is_finished() for request in stuck)


def test_a_frozen_decode_engine_leaves_staging_buffers_for_another(cluster):
    def send_bytes(link, buffers):
        """As a full socket would."""
        if link in stalled or (freezing.is_set() and sum(map(len, buffers)) > MID_PAGE):
            stalled.append(link)
            thaw.wait(60)
        real_send_bytes(link, buffers)

    prefill, frozen, healthy = cluster.start("prefill"), cluster.start("decode", tp=2), cluster.start("decode")
    freezing, thaw, stalled, real_send_bytes = threading.Event(), threading.Event(), [], Link.send_bytes
    leases = prefill.ranks[0].kv.kv_connector._sender.leases._leases
    with mock.patch.object(Link, "send_bytes", send_bytes):
        freezing.set()
        stuck = [send(cluster, prefill, frozen, token) for token in range(4)]
        cluster.run_until(
            lambda: sum(lease.readers for lease in leases.values()) == 8 and len(stalled) >= MAX_TRANSFERS_PER_ENGINE,
            "both ranks to ask for every prompt",
        )
        assert buffers_in_use(prefill) == MAX_TRANSFERS_PER_ENGINE
        freezing.clear()
        assert failure(cluster, healthy, send(cluster, prefill, healthy, 99)) is None
        thaw.set()
        assert {failure(cluster, frozen, request) for request in stuck} == {None}


def test_decode_takes_no_staging_buffer_while_prefill_has_none_and_is_told_why(cluster):
    """Else each could hold the staging buffer that the other waits for."""
    prefill = cluster.start("prefill", kv={"buffer_size": 1 << 20, "transfer_timeout": 0.3})
    decode = cluster.start("decode")
    with copier_of(prefill)._staging_buffer(deadline=0):
        assert failure(cluster, decode, send(cluster, prefill, decode, 1)) == "buffer_full"
    assert copier_of(decode).allocated == 0
