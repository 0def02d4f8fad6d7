"""Requests go where their model is served, caches stay among equal weights, and refusals come before work."""

import asyncio
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from rig.router_process import router_process
from rig.wait import eventually

DECODES = ["decode", *(f"decode{number}" for number in range(2, 7))]
OLD, NEW = "a" * 40, "b" * 40


def loaded(commit):
    return {"weights": f"qwen@{commit}", "commit": commit}


async def rejoined(stack):
    stack.rejoin(*(engine.name for engine in stack.engines))
    await stack.described()


def callers(stack):
    return {engine.name for engine in stack.engines if engine.calls}


async def test_each_served_name_goes_only_to_the_pods_that_have_it(start):
    stack = await start("encoder", "prefill", "prefill2", *DECODES)
    stack.encoder.names = stack.prefill2.names = stack.decode6.names = ["new"]
    await rejoined(stack)
    responses = await asyncio.gather(*(stack.ask(stack.image()) for _ in range(30)))
    assert {response.status for response in responses} == {200}
    assert not any("fallback" in response.route for response in responses)
    assert callers(stack) == {"encoder", "prefill", *DECODES[:5]}
    assert [(await stack.ask(model="new")).text for _ in range(5)] == ["decode6"] * 5
    assert len(stack.prefill2.calls) == 5


async def test_a_transcription_goes_to_a_pod_with_its_model(start):
    stack = await start(*DECODES)
    stack.decode3.names = ["whisper"]
    await rejoined(stack)
    for _ in range(5):
        form = aiohttp.FormData({"model": "whisper"})
        form.add_field("file", b"sound", filename="a.wav")
        assert (await stack.request("POST", "/v1/audio/transcriptions", data=form)).status == 200
    assert callers(stack) == {"decode3"}


async def test_a_name_whose_pods_fail_is_not_called_unknown(start):
    stack = await start("decode", "decode2")
    stack.decode2.names = ["new"]
    await rejoined(stack)
    stack.decode.refuse(500)
    assert ((await stack.ask()).status, stack.decode2.calls) == (500, [])


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_a_pod_that_fails_at_once_gets_no_more_than_an_equal_share(start, status):
    stack = await start(*DECODES)
    *good, bad = stack.engines
    for _ in range(60):
        bad.refuse(status)
        for engine in good:
            engine.pause()
    asking = []
    for sent in range(1, 61):
        asking.append(asyncio.create_task(stack.ask()))
        await eventually(
            lambda sent=sent: sum(len(one.calls) for one in good) + sum(task.done() for task in asking) == sent,
            "the request to be placed",
        )
    assert 1 <= len(bad.calls) <= 60 // 6 + 2
    for engine in good:
        engine.resume.set()
    statuses = Counter(response.status for response in await asyncio.gather(*asking))
    assert statuses[200] == (60 if status == 500 else 60 - len(bad.calls))


async def test_a_pod_that_failed_once_gets_its_share_again(start):
    stack = await start("decode", "decode2")
    stack.decode.refuse(400)
    for number in range(60):
        await stack.ask(f"question {number}")
    assert len(stack.decode.calls) > 1


@pytest.mark.parametrize("nixl", [False, True])
async def test_caches_move_only_between_pods_with_the_same_weights(start, nixl):
    stack = await start("encoder", "prefill", "decode", "encoder2", "prefill2", "decode2")
    for engine in stack.engines:
        engine.loaded, engine.speaks_nixl = loaded(NEW if engine.name.endswith("2") else OLD), nixl
    await rejoined(stack)
    await asyncio.gather(*(stack.ask(stack.image(b"image %d" % number)) for number in range(40)))
    for decode, suffix, other in (stack.decode, "", "2"), (stack.decode2, "2", ""):
        handoffs = str([(body["ec_transfer_params"], body["kv_transfer_params"]) for body in decode.calls])
        assert f"prefill{suffix}/" in handoffs
        assert f"prefill{other}/" not in handoffs
        assert f"encoder{other}/" not in handoffs
    commits = (await stack.verified_as("verified"))["commits"]
    assert commits == {engine.name: engine.loaded["commit"] for engine in stack.engines}


async def test_a_pod_that_comes_back_with_other_weights_is_set_apart(stack):
    for engine in stack.engines:
        engine.loaded = loaded(OLD)
    await rejoined(stack)
    stack.decode.loaded = loaded(NEW)
    stack.rejoin("decode")
    response = await stack.ask(stack.image())
    assert (response.status, "remote" in response.route and response.text == "decode") == (200, False)
    assert "weights" in (await stack.verified_as("pending"))["message"]


async def test_a_request_waits_for_a_pod_that_has_just_become_ready(stack):
    stack.rejoin("encoder", "prefill", "decode")
    assert (await stack.ask(stack.image())).route == "encode=remote,prefill=remote"


async def test_a_pod_that_does_not_say_what_it_serves_is_not_used_until_it_does(start):
    stack = await start("decode")
    stack.decode.loaded = ["not a description"]
    await rejoined(stack)
    assert ((await stack.ask()).status, stack.decode.calls) == (503, [])
    assert "decode has not told" in (await stack.verification()).json["message"]
    stack.decode.loaded = {}
    await stack.verified_as("verified")
    assert (await stack.ask()).status == 200


@pytest.mark.parametrize("fields", [{"model": "other"}, {"max_tokens": 2049}, {"max_completion_tokens": 10**6}, {}])
async def test_a_request_that_will_be_refused_reaches_one_engine_and_no_encoder(start, fields):
    stack = await start()
    for engine in stack.engines:
        engine.max_model_len, engine.fails_dry_runs = 2048, not fields
    refusing = asyncio.Event()

    async def refuse(_):
        await refusing.wait()
        return web.json_response({"error": {"message": "vLLM's words"}}, status=400)

    stack.decode.faults.append(refuse)
    async with router_process(stack):
        large = asyncio.create_task(stack.ask(*(stack.image(b"image %d" % number) for number in range(64)), **fields))
        await eventually(lambda: stack.decode.calls, "the whole request")
        assert callers(stack) == {"decode"}
        assert (await stack.ask()).status == 200
        refusing.set()
        assert ((await large).status, (await large).error) == (400, "vLLM's words")
    assert [dry_run["items"] for dry_run in stack.prefill.dry_runs] == ([] if fields else [{"image": 64}])


async def test_a_dry_run_has_no_media_and_is_spared_where_little_is_at_stake(stack):
    images = stack.image(b"one"), stack.image(b"two")
    for parts in images, images, [stack.image(b"three")], []:
        assert (await stack.ask(*parts)).status == 200
    [dry_run] = stack.prefill.dry_runs
    assert dry_run["request"]["messages"][0]["content"] == [{"type": "text", "text": "."}] * 2


async def test_an_engine_that_takes_any_name_still_gets_split_requests(stack):
    for engine in stack.engines:
        engine.loaded = {"takes_any_name": True}
    await rejoined(stack)
    assert (await stack.ask(stack.image(), model="anything")).route == "encode=remote,prefill=remote"


async def test_an_output_limit_of_the_whole_context_is_split_as_vllm_accepts_it(stack):
    for engine in stack.engines:
        engine.max_model_len = 2048
    await rejoined(stack)
    assert (await stack.ask(stack.image(), max_tokens=2048)).route == "encode=remote,prefill=remote"


async def test_an_engine_that_does_not_tell_its_commit_of_a_branch_gets_no_cache_from_one_that_does(start):
    stack = await start("prefill", "decode")
    stack.prefill.loaded, stack.decode.loaded, stack.prefill.speaks_nixl = loaded(NEW), {}, True
    stack.annotate("prefill", model="qwen")
    await rejoined(stack)
    assert (await stack.ask()).route == "encode=none,prefill=fallback"
    assert not any("kv_transfer_params" in body for engine in stack.engines for body in engine.calls)


async def test_an_engine_that_could_not_resolve_its_branch_is_reported_for_the_operator_to_replace(start):
    stack = await start("prefill", "decode")
    stack.prefill.loaded, stack.decode.loaded = loaded(NEW), {"weights": "qwen@main"}
    stack.annotate("prefill", "decode", model="qwen")
    await rejoined(stack)
    assert (await stack.verification()).json["commits"] == {"prefill": NEW, "decode": "unknown"}


async def test_every_name_that_a_pod_serves_is_listed_once(start):
    stack = await start(*DECODES)
    stack.decode4.names, stack.decode5.names = ["new"], ["new", "qwen"]
    await rejoined(stack)
    listed = (await stack.request("GET", "/v1/models")).json["data"]
    assert sorted(model["id"] for model in listed) == ["new", "qwen"]


async def test_an_item_past_the_encoders_budget_is_left_to_the_engine_that_prefills(stack):
    stack.encoder.refuse(
        400, "item with 20000 embedding tokens, which exceeds the pre-allocated encoder cache size 16384"
    )
    assert (await stack.ask(stack.image())).route == "encode=fallback,prefill=remote"
