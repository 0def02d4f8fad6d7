"""KV pages from prefill to decode. The scripted model checks every page that a token attends to."""

import functools
import itertools
import sys
from unittest import mock

import pytest
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

from epd_connector.contracts.handoff import read_report, read_ticket
from epd_connector.contracts.keys import ClusterKey
from epd_connector.kv import receiver
from epd_connector.transport.leases import LeaseKeeper
from rig.relay import Relay
from rig.scripted_cluster import Image
from rig.scripted_config import CHUNKED, FULL, SLIDING

PROMPT = list(range(100, 170))
BLOCK_BYTES = 2 * 4 * 16 * 64 * 4  # layers, heads, tokens, K and V, float32
SHORT = {"transfer_timeout": 0.2, "lease_timeout": 0.3}


def decode(cluster, engine, ticket, prompt=PROMPT):
    """How many prompt tokens the engine ran itself, and its report."""
    response = cluster.ask(engine, prompt, kv=ticket)
    assert response.finish_reason == FinishReason.LENGTH
    return engine.prompt_tokens_run[response.request_id], read_report(response.kv_transfer_params)


@pytest.mark.parametrize("length", [1, 2, 16, 17, 70])
def test_decode_runs_only_the_last_prompt_token(cluster, length):
    prefill, decoder = cluster.start("prefill", step_tokens=24), cluster.start("decode")
    prompt = PROMPT[:length]
    tokens, report = decode(cluster, decoder, cluster.prefill(prefill, prompt), prompt)
    assert (tokens, report.failure) == (1, None)
    assert report.bytes == -(-(length - 1) // 16) * BLOCK_BYTES


def test_only_blocks_that_decode_lacks_are_moved(cluster):
    prefill, decoder = cluster.start("prefill"), cluster.start("decode")
    decode(cluster, decoder, cluster.prefill(prefill, PROMPT))
    longer = PROMPT[:64] + [9] * 20
    tokens, report = decode(cluster, decoder, cluster.prefill(prefill, longer), longer)
    assert (tokens, report.bytes) == (1, 2 * BLOCK_BYTES)


def test_a_prompt_that_decode_has_whole_frees_prefill(cluster):
    prefill, decoder = cluster.start("prefill"), cluster.start("decode")
    for _ in range(2):
        tokens, report = decode(cluster, decoder, cluster.prefill(prefill, PROMPT[:65]), PROMPT[:65])
    cluster.settle()
    assert (tokens, report.bytes, decoder.kv_figures["hits"], prefill.kv_figures["expired_leases"]) == (1, 0, 1, 0)


@pytest.mark.parametrize(("prefill_tp", "decode_tp", "heads"), [(2, 2, 4), (2, 1, 4), (1, 2, 4), (4, 1, 2), (1, 4, 2)])
@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
def test_each_rank_gets_its_own_heads(cluster, prefill_tp, decode_tp, heads, layout):
    prefill = cluster.start("prefill", tp=prefill_tp, heads=heads, layout=layout)
    decoder = cluster.start("decode", tp=decode_tp, heads=heads, layout=layout)
    assert decode(cluster, decoder, cluster.prefill(prefill, PROMPT))[0] == 1


@pytest.mark.parametrize("layout", [each.name for each in KVCacheLayout])
def test_every_layout_moves(cluster, layout):
    prefill, decoder = cluster.start("prefill", layout=layout), cluster.start("decode", layout=layout, blocks=99)
    assert decode(cluster, decoder, cluster.prefill(prefill, PROMPT))[0] == 1


def test_blocks_that_the_kernel_splits_move_whole(cluster):
    prefill, decoder = (cluster.start(role, kernel_block_size=4) for role in ("prefill", "decode"))
    assert decode(cluster, decoder, cluster.prefill(prefill, PROMPT))[0] == 1


@pytest.mark.parametrize("managers", [SLIDING, CHUNKED], ids=["sliding", "chunked"])
def test_local_attention_gets_its_blocks_at_every_length(cluster, managers):
    prefill, decoder = (cluster.start(role, managers=managers, step_tokens=24) for role in ("prefill", "decode"))
    for length in range(50, 67):
        prompt = [length] * length
        assert decode(cluster, decoder, cluster.prefill(prefill, prompt), prompt)[0] == 1, length


def test_blocks_that_a_window_has_left_are_not_moved(cluster):
    prefill, decoder = (cluster.start(role, managers=SLIDING) for role in ("prefill", "decode"))
    report = decode(cluster, decoder, cluster.prefill(prefill, PROMPT))[1]
    assert report.bytes == (5 + 3) * BLOCK_BYTES  # the last token's window of 24 lies in three of the five blocks


def test_data_ranks_serve_their_own_pages_side_by_side(cluster):
    prefills = [cluster.start("prefill", tp=2, dp_rank=rank, port=19_000) for rank in range(2)]
    decoders = [cluster.start("decode", dp_rank=rank, port=19_000) for rank in range(2)]
    for number, (prefill, decoder) in enumerate(itertools.product(prefills, decoders)):
        prompt = [number, *PROMPT]
        assert decode(cluster, decoder, cluster.prefill(prefill, prompt), prompt)[0] == 1


def test_pages_wait_for_the_step_that_computed_them_and_no_later_one(cluster):
    prefill, decoder = cluster.start("prefill", step_tokens=48), cluster.start("decode")
    copier = prefill.ranks[0].kv.kv_connector._sender.copier
    steps = itertools.count(1)
    with (
        mock.patch.object(copier, "record_event", lambda: next(steps)),
        mock.patch.object(copier, "read", wraps=copier.read) as read,
    ):
        first, other = (
            prefill.add(cluster.request(prompt, max_tokens=1, kv={"do_remote_decode": True}))
            for prompt in (PROMPT, [9] * 400)
        )
        cluster.ask(decoder, PROMPT, kv=cluster.finish(prefill, first).kv_transfer_params)
        cluster.ask(decoder, [9] * 400, kv=cluster.finish(prefill, other).kv_transfer_params)
    assert [call.args[2] for call in read.call_args_list] == [2, 10]


def test_a_long_prompt_is_dealt_to_several_links(cluster, monkeypatch):
    monkeypatch.setattr(receiver, "SMALLEST_STRIPE", BLOCK_BYTES)
    prefill, decoder = cluster.start("prefill", tp=2, managers=SLIDING), cluster.start("decode", managers=SLIDING)
    tokens, report = decode(cluster, decoder, cluster.prefill(prefill, PROMPT))
    cluster.settle()
    assert (tokens, report.bytes, prefill.kv_figures["transfers:sent"]) == (1, (5 + 3) * BLOCK_BYTES, 4)


def test_sizes_that_do_not_divide_are_recomputed(cluster):
    prefill, decoder = cluster.start("prefill", tp=3, heads=6), cluster.start("decode", tp=2, heads=6)
    assert decode(cluster, decoder, cluster.prefill(prefill, PROMPT))[1].failure == "wrong_layout"


def test_blocks_stay_with_an_aborted_load_until_the_last_of_its_links_has_ended(cluster):
    prefill, decoder = cluster.start("prefill", tp=2), cluster.start("decode")
    ticket = cluster.prefill(prefill, PROMPT)
    first, second = read_ticket(ticket).peers
    with Relay(first, "freeze", 20_000) as slow, Relay(second, "freeze", 20_000) as broken:
        request = decoder.add(cluster.request(PROMPT, kv=slow.reroute(broken.reroute(ticket))))
        cluster.run_until(lambda: slow.struck.is_set() and broken.struck.is_set(), "both links to be under way")
        decoder.abort(request)
        broken.cut()
        cluster.ask(decoder, [9] * 20, max_tokens=50)
        assert request.request_id in decoder.scheduler.requests


def test_the_scheduler_hooks_do_no_io(cluster):
    def note(frame, event, function):
        if event == "c_call":
            modules.add(type(function.__self__).__module__ if function.__module__ is None else function.__module__)
        elif event == "call":
            modules.add(frame.f_globals["__name__"])

    def profiled(hook, *args, **options):
        sys.setprofile(note)
        try:
            return hook(*args, **options)
        finally:
            sys.setprofile(None)

    encoder, prefill, decoder = engines = [cluster.start(role) for role in ("encoder", "prefill", "decode")]
    modules, image = set(), Image("cat")
    for engine, hook in itertools.product(engines, ("add_request", "schedule", "update_from_output")):
        setattr(engine.scheduler, hook, functools.partial(profiled, getattr(engine.scheduler, hook)))
    for _ in range(2):
        modules.clear()  # of what the first request imports
        offers = cluster.encode(encoder, image)
        cluster.ask(decoder, image, PROMPT, ec=offers, kv=cluster.prefill(prefill, image, PROMPT, ec=offers))

    assert "epd_connector.transport.leases" in modules
    assert not {name.partition(".")[0] for name in modules} & {"zmq", "socket", "_socket", "ssl", "io", "_io", "select"}


def test_another_layout_is_recomputed(cluster):
    prefill, decoder = cluster.start("prefill", layout="LBHNC"), cluster.start("decode", layout="LBNHC")
    tokens, report = decode(cluster, decoder, cluster.prefill(prefill, PROMPT))
    assert (tokens, report.failure) == (len(PROMPT), "wrong_identity")


def test_a_ticket_from_before_a_restart_gets_no_other_requests_pages(cluster):
    prefill, decoder = cluster.start("prefill"), cluster.start("decode")
    stale = cluster.prefill(prefill, PROMPT)
    prefill.kill()
    prefill = cluster.start("prefill", port=prefill.port)
    other = cluster.prefill(prefill, PROMPT[::-1])
    assert decode(cluster, decoder, stale)[1].failure == "lease_ended"
    assert decode(cluster, decoder, other, PROMPT[::-1])[0] == 1


@pytest.mark.parametrize("managers", [FULL, SLIDING], ids=["full", "hybrid"])
def test_a_ticket_works_once(cluster, managers):
    prefill, first, second = (cluster.start(role, managers=managers) for role in ("prefill", "decode", "decode"))
    ticket = cluster.prefill(prefill, PROMPT)
    decode(cluster, first, ticket)
    cluster.settle()
    assert decode(cluster, second, ticket)[1].failure == "lease_ended"


def test_a_ticket_for_another_prompt_is_not_used(cluster):
    prefill, decoder = cluster.start("prefill"), cluster.start("decode")
    tokens, report = decode(cluster, decoder, cluster.prefill(prefill, PROMPT), PROMPT[::-1])
    assert (tokens, report.failure) == (len(PROMPT), "wrong_prompt")


def test_a_ticket_for_the_same_text_with_another_image_is_not_used(cluster):
    prefill, decoder = cluster.start("prefill"), cluster.start("decode")
    ticket = cluster.prefill(prefill, Image("1 ends alike"), PROMPT)
    response = cluster.ask(decoder, Image("2 ends alike"), PROMPT, kv=ticket)
    assert read_report(response.kv_transfer_params).failure == "wrong_prompt"


def test_blocks_come_back_when_the_lease_ends(cluster):
    prefill, decoder = cluster.start("prefill", kv=SHORT), cluster.start("decode")
    ticket = cluster.prefill(prefill, PROMPT)
    cluster.assert_nothing_held()
    assert prefill.kv_figures["expired_leases"] == 1
    assert decode(cluster, decoder, ticket)[1].failure == "lease_ended"


def test_the_router_can_release_a_lease_before_the_worker_has_heard_of_it(cluster):
    prefill = cluster.start("prefill", tp=2)
    keeper = LeaseKeeper(ClusterKey.from_environment(), control_timeout=30)
    keeper.release(read_ticket(cluster.prefill(prefill, PROMPT)))
    keeper.close()
    cluster.settle()
    assert prefill.kv_figures["expired_leases"] == 0


def test_a_lease_is_renewed_while_its_request_queues(cluster):
    prefill = cluster.start("prefill", kv={"transfer_timeout": 1.0, "lease_timeout": 1.5})
    decoder = cluster.start("decode")
    request = decoder.add(cluster.request(PROMPT, kv=cluster.prefill(prefill, PROMPT)))
    decoder.alive = False  # it queues the request, but does not step
    cluster.prefill(prefill, PROMPT[::-1])
    cluster.run_until(lambda: prefill.kv_figures["expired_leases"], "a younger lease to run out")
    decoder.alive = True
    cluster.finish(decoder, request)
    assert decoder.prompt_tokens_run[request.request_id] == 1


@pytest.mark.parametrize("steps", range(5))
def test_an_abort_on_decode_frees_both_engines(cluster, steps):
    prefill, decoder = cluster.start("prefill"), cluster.start("decode", tp=2)
    request = decoder.add(cluster.request(PROMPT, kv=cluster.prefill(prefill, PROMPT), max_tokens=50))
    for _ in range(steps):
        decoder.step()
    decoder.abort(request)
    cluster.settle()
    assert (request.status, prefill.kv_figures["expired_leases"]) == (RequestStatus.FINISHED_ABORTED, 0)


def test_an_abort_on_prefill_holds_nothing(cluster):
    prefill = cluster.start("prefill", step_tokens=16)
    request = prefill.add(cluster.request(PROMPT, max_tokens=1, kv={"do_remote_decode": True}))
    prefill.step()
    prefill.abort(request)
    cluster.settle()
    assert prefill.kv_figures["expired_leases"] == 0


@pytest.mark.parametrize(
    "params", ["text", [1], {"do_remote_prefill": True}, {"do_remote_prefill": 1, "epd": {"lease": 1}}]
)
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_parameters_of_the_wrong_type_mean_prefilling_here(cluster, role, params):
    assert decode(cluster, cluster.start(role), params)[0] == len(PROMPT)


def test_a_preempted_request_without_its_media_still_finishes(cluster):
    encoder, prefill, decoder = cluster.start("encoder"), cluster.start("prefill"), cluster.start("decode", blocks=10)
    requests = []
    for image in (Image("cat"), Image("dog")):
        options = {"ec": cluster.encode(encoder, image), "metadata_only": True}
        ticket = cluster.prefill(prefill, image, PROMPT[:8], **options)
        requests.append(cluster.request(image, PROMPT[:8], kv=ticket, max_tokens=80, **options))
    for request in requests:
        decoder.add(request)

    assert {cluster.finish(decoder, request).finish_reason for request in requests} == {FinishReason.LENGTH}
    assert sum(request.num_preemptions for request in requests) > 0
    assert (encoder.encoded, prefill.encoded, decoder.encoded) == (["cat", "dog"], [], [])


def test_video_pruning_is_refused_at_start_up(cluster, monkeypatch):
    media = cluster.start("decode").scheduler.vllm_config.model_config.multimodal_config
    monkeypatch.setattr(media, "video_pruning_rate", 0.5)
    with pytest.raises(ValueError, match="--video-pruning-rate"):
        cluster.start("decode")
