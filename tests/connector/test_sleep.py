"""What a sleep does to the connectors. vLLM unmaps memory only once its scheduler is idle, so that is what counts."""

import threading

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.handoff import read_report, read_ticket
from rig.disks import MIB
from rig.relay import Relay
from rig.scripted_cluster import Image

PROMPT = list(range(100, 170))
CAT = Image("cat")


def reset_encoder_cache(engine):
    engine.scheduler.reset_encoder_cache()
    for rank in engine.ranks:
        rank.model.encoder_outputs.clear()
        rank.ec.reset()


def abort_and_end_leases(engine):
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    reset_encoder_cache(engine)


def sleep_and_wake(cluster, engine):
    """The scheduler's and the connectors' part in the operator's calls, from the pause on."""
    cluster.run_until(lambda: engine.idle, "the pause to end")
    reset_encoder_cache(engine)
    cluster.run_until(lambda: engine.idle, "the sleep to begin")
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    reset_encoder_cache(engine)
    assert engine.idle, "it would step with its memory unmapped"
    engine.assert_nothing_held()
    for rank in engine.ranks:
        for pages in rank.model.pages.values():
            pages.zero_()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)


def test_a_lease_does_not_hold_up_a_sleep_and_its_ticket_gets_no_pages_afterwards(cluster):
    prefill, decode = cluster.start("prefill", tp=2), cluster.start("decode")
    stale = cluster.prefill(prefill, PROMPT)
    abort_and_end_leases(prefill)
    sleep_and_wake(cluster, prefill)

    other = [9] * 40
    fresh = cluster.prefill(prefill, other)
    for prompt, ticket, failure in (PROMPT, stale, Reason.LEASE_ENDED), (other, fresh, None):
        assert read_report(cluster.ask(decode, prompt, kv=ticket).kv_transfer_params).failure == failure


def test_a_reset_spares_the_leases_that_come_after_it(cluster):
    prefill, decode = cluster.start("prefill"), cluster.start("decode")
    assert prefill.scheduler.reset_prefix_cache(reset_connector=True)
    response = cluster.ask(decode, PROMPT, kv=cluster.prefill(prefill, PROMPT))
    assert decode.prompt_tokens_run[response.request_id] == 1


def test_prefill_is_not_idle_while_a_thread_reads_its_pages(cluster, monkeypatch):
    prefill, decode = cluster.start("prefill"), cluster.start("decode")
    copier = prefill.ranks[0].kv.kv_connector._sender.copier
    read, reading, go_on = copier.read, threading.Event(), threading.Event()

    def slow_read(*args):
        reading.set()
        go_on.wait(30)
        read(*args)

    monkeypatch.setattr(copier, "read", slow_read)
    request = decode.add(cluster.request(PROMPT, kv=cluster.prefill(prefill, PROMPT)))
    cluster.run_until(reading.is_set, "the read to begin")
    abort_and_end_leases(prefill)
    for _ in range(20):
        prefill.step()
    assert not prefill.idle

    go_on.set()
    sleep_and_wake(cluster, prefill)
    assert read_report(cluster.finish(decode, request).kv_transfer_params).failure is None


def test_decode_is_not_idle_while_a_thread_writes_its_pages(cluster):
    prefill, decode = cluster.start("prefill"), cluster.start("decode")
    ticket = cluster.prefill(prefill, PROMPT)
    with Relay(read_ticket(ticket).peers[0], "freeze", 20_000) as relay:
        decode.add(cluster.request(PROMPT, kv=relay.reroute(ticket)))
        cluster.run_until(relay.struck.is_set, "the load to be under way")
        abort_and_end_leases(decode)
        for _ in range(20):
            decode.step()
        assert not decode.idle
    sleep_and_wake(cluster, decode)


def test_an_encoder_sleeps_with_a_lease_and_encodes_again_afterwards(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer")
    cluster.encode(encoder, CAT)
    cluster.until_saved(encoder, CAT)
    abort_and_end_leases(encoder)
    sleep_and_wake(cluster, encoder)
    assert encoder.ranks[0].ec.ec_connector._sender.store.used == 0

    cluster.ask(consumer, CAT, PROMPT, ec=cluster.encode(encoder, CAT), metadata_only=True)
    assert (encoder.encoded, consumer.encoded) == (["cat", "cat"], [])


def test_a_consumer_drops_its_items_before_it_sleeps_and_fetches_them_again(cluster):
    encoder, consumer = cluster.start("encoder"), cluster.start("consumer", tp=2)
    for _ in range(2):
        response = cluster.ask(consumer, CAT, PROMPT, ec=cluster.encode(encoder, CAT), metadata_only=True)
        assert response.finish_reason == FinishReason.LENGTH
        sleep_and_wake(cluster, consumer)
        assert not any(rank.ec.ec_connector._receiver.items for rank in consumer.ranks)
    assert (consumer.ec_figures["bytes:received"], consumer.encoded) == (2 * 2 * CAT.size, [])


def test_pages_on_a_disk_outlive_a_sleep_that_had_to_end_a_lease(cluster, tmp_path):
    offload = {"memory": 4 * MIB, "ssd": {"folder": str(tmp_path), "size": 64 * MIB}}
    prefill = cluster.start("prefill", offload=offload)
    cluster.prefill(prefill, PROMPT)
    cluster.run_until(lambda: prefill.kv_figures["disk_writes:ssd"] >= len(PROMPT) // 16, "the writes")
    abort_and_end_leases(prefill)
    sleep_and_wake(cluster, prefill)

    assert prefill.prompt_tokens_run[cluster.ask(prefill, PROMPT).request_id] == len(PROMPT) % 16
