import asyncio
from contextlib import suppress

import aiohttp
import pytest

from rig.stand_in_engine import ABORTED
from rig.wait import eventually

streamed_or_not = pytest.mark.parametrize("stream", [False, True])
each_role = pytest.mark.parametrize("role", ["encoder", "prefill", "decode"])
STAGES = {"encoder": "encode", "prefill": "prefill", "decode": "decode"}
INTERNAL = {"error": {"message": "Internal server error", "code": 500}}


async def break_pod(stack, role, how):
    engine = getattr(stack, role)
    stack.encoder.metadata = {}
    match how:
        case "no_pod":
            stack.remove(role)
        case "unreachable":
            await stack.unplug(role)
        case "engine_error":
            engine.refuse(500)
        case "key_refused":
            engine.refuse(401)
        case "aborted":
            engine.is_aborting = True
        case "bad_answer":
            engine.respond(kv_transfer_params="?")


each_fault = pytest.mark.parametrize(
    "how", ["no_pod", "unreachable", "engine_error", "key_refused", "aborted", "bad_answer"]
)


@each_role
@each_fault
async def test_another_engine_does_the_work_of_a_failed_stage(stack, role, how):
    await break_pod(stack, role, how)
    response = await stack.ask(stack.image())
    assert response.text == ("prefill" if role == "decode" else "decode")
    assert response.route == (
        "encode=fallback,prefill=remote" if role == "encoder" else "encode=remote,prefill=fallback"
    )
    assert await stack.metric("epd_router_fallbacks_total", stage=STAGES[role], reason=how) == 1
    assert await stack.metric("epd_router_fallbacks_total") == 1


@each_role
@pytest.mark.parametrize("how", ["no_pod", "engine_error"])
async def test_a_failed_stage_without_fallback_is_503(start, role, how):
    stack = await start(fallback={STAGES[role]: False})
    await break_pod(stack, role, how)
    response = await stack.ask(stack.image())
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert f"router.fallback.{STAGES[role]}" in response.error


@each_role
async def test_a_failed_call_is_tried_on_another_pod_first(start, role):
    stack = await start("encoder", "prefill", "decode", f"{role}2")
    await stack.unplug(role)
    for number in range(6):
        response = await stack.ask(stack.image(b"%d" % number))
        assert (response.status, response.route) == (200, "encode=remote,prefill=remote")


async def test_a_request_that_breaks_engines_reaches_two_and_gets_their_error(start):
    stack = await start("decode", "decode2", "decode3", "decode4")
    for engine in stack.engines:
        engine.refuse(500, "it broke")
    response = await stack.ask()
    assert (response.status, response.error) == (500, "it broke")
    assert sum(len(engine.calls) for engine in stack.engines) == 2


@pytest.mark.parametrize("role", ["encoder", "prefill"])
async def test_a_producer_that_hands_nothing_over_is_a_fallback(stack, role):
    getattr(stack, role).respond(choices=[], ec_transfer_params={"id": {"metadata": {"grid": [1]}}})
    assert "fallback" in (await stack.ask(stack.image())).route
    assert await stack.metric("epd_router_fallbacks_total", stage=STAGES[role], reason="no_handoff") == 1


async def test_bytes_and_metadata_are_never_mixed(stack):
    stack.encoder.refuse(500)
    response = await stack.ask(stack.image(b"A"), stack.image(b"B"))
    assert response.route == "encode=fallback,prefill=remote"
    assert [part["type"] for part in stack.decode.parts] == ["image_url", "image_url"]


@each_role
@streamed_or_not
async def test_a_refusal_keeps_its_status_and_body(stack, role, stream):
    getattr(stack, role).refuse(400, "too long")
    response = await stack.ask(stack.image(), stream=stream)
    assert (response.status, response.json) == (400, {"error": {"message": "too long", "code": 400}})
    assert response.route.count("remote") == list(STAGES).index(role)
    assert stack.released_by("encoder") == ([] if role == "encoder" else ["encoder/1"])
    assert stack.released_by("prefill") == (["prefill/1"] if role == "decode" else [])


async def test_an_error_event_before_the_first_token_keeps_its_status(stack):
    error = {"error": {"message": "bad grammar", "code": 400}}
    stack.decode.stream(b": keep-alive\n\n", stack.ROLE, error, stack.DONE)
    response = await stack.ask(stream=True)
    assert (response.status, response.json) == (400, error)
    assert stack.released == ["prefill/1"]


@streamed_or_not
async def test_a_lost_item_is_retried_with_its_bytes(start, stream):
    stack = await start("encoder", "decode")
    if stream:
        stack.decode.stream(stack.ROLE, INTERNAL, stack.DONE)
    else:
        stack.decode.refuse(500)
    response = await stack.ask(stack.image(), stream=stream)
    assert (response.text, response.route) == ("decode", "encode=fallback,prefill=local")
    assert stack.decode.parts == stack.encoder.parts
    assert stack.released == ["encoder/1"]
    assert await stack.metric("epd_router_fallbacks_total", reason="item_lost") == 1


async def test_without_fallback_a_lost_item_is_encoded_once_more(start):
    stack = await start(fallback={"encode": False})
    stack.prefill.refuse(500)
    assert (await stack.ask(stack.image())).route == "encode=remote,prefill=remote"
    assert len(stack.encoder.calls) == 2
    stack.prefill.refuse(500)
    stack.prefill.refuse(500)
    assert (await stack.ask(stack.image(b"another"))).status == 503


async def test_a_recomputation_in_an_engine_shows_as_a_fallback(stack):
    stack.decode.recomputed = "peer_lost"
    assert (await stack.ask()).route == "encode=none,prefill=fallback"
    assert stack.released == ["prefill/1"]
    stack.decode.recomputed, stack.prefill.recomputed = None, "evicted"
    assert (await stack.ask(stack.image())).route == "encode=fallback,prefill=remote"
    assert await stack.metric("epd_router_fallbacks_total", stage="prefill", reason="peer_lost") == 1
    assert await stack.metric("epd_router_fallbacks_total", stage="encode", reason="evicted") == 1


@pytest.mark.parametrize("ending", ["dies", "dies inside an event", "ends early", "aborts"])
async def test_a_stream_that_is_cut_short_ends_in_an_error_event(stack, ending):
    steps = {
        "dies": ["die"],
        "dies inside an event": [b'data: {"choi', "die"],
        "ends early": [],
        "aborts": [b"event: error\n" + stack.event(ABORTED)],
    }[ending]
    stack.decode.stream(stack.ROLE, stack.token("Once"), "wait", *steps)
    async with stack.session.post(stack.url + "/v1/chat/completions", json=stack.chat(stream=True)) as response:
        stack.decode.resume.set()
        *events, error, done, _ = (await response.read()).split(b"\n\n")
    assert b"\n\n".join([*events, b""]) == stack.event(stack.ROLE) + stack.event(stack.token("Once"))
    assert error.startswith(b'data: {"error":{"message":"The engine stopped before the answer was complete')
    assert done == b"data: [DONE]"


async def test_a_huge_event_split_inside_a_character_arrives_intact(stack):
    sent = stack.event(stack.ROLE) + stack.event(stack.token("é" * 2**19 + '"finish_reason":"abort"')) + stack.DONE
    middle = sent.index("é".encode()) + 1
    stack.decode.stream(sent[:middle], sent[middle:-1], sent[-1:])
    assert (await stack.ask(stream=True)).body == sent


async def test_transfer_parameters_are_taken_out_of_a_stream(stack):
    last = {**stack.token("!", "stop"), "kv_transfer_params": {"remote_host": "a pod"}}
    stack.decode.stream(stack.ROLE, stack.token("Hi"), last, stack.DONE)
    response = await stack.ask(stream=True)
    assert response.text == "Hi!"
    assert b"a pod" not in response.body


@each_role
@streamed_or_not
async def test_a_client_that_leaves_stops_the_work(stack, role, stream):
    engine = getattr(stack, role)
    engine.pause()
    asking = asyncio.create_task(stack.ask(stack.image(), stream=stream))
    await eventually(lambda: engine.calls, "the call")
    asking.cancel()
    await eventually(lambda: engine.aborted, "the engine to see the disconnect")
    assert await stack.metric("epd_router_requests_in_flight") == 0
    assert stack.released_by("prefill") == (["prefill/1"] if role == "decode" else [])


@pytest.mark.parametrize("role", ["encoder", "prefill"])
async def test_a_lease_that_is_granted_just_after_the_client_left_is_given_back(stack, role, monkeypatch):
    monkeypatch.setattr("epd_router.engine_client.client.LINGER", 30)
    engine = getattr(stack, role)
    engine.pause()
    asking = asyncio.create_task(stack.ask(stack.image()))
    await eventually(lambda: engine.calls, "the call")
    asking.cancel()
    async with asyncio.timeout(30):
        while await stack.metric("epd_router_requests_in_flight"):
            pass
    engine.resume.set()
    await eventually(lambda: stack.released_by(role) == [f"{role}/1"], "the lease to be released")
    assert not stack.decode.calls


async def test_a_router_that_stops_still_gives_back_a_lease_that_is_on_its_way(stack, monkeypatch):
    monkeypatch.setattr("epd_router.engine_client.client.LINGER", 30)
    stack.encoder.pause()
    asking = asyncio.create_task(stack.ask(stack.image()))
    await eventually(lambda: stack.encoder.calls, "the call")
    asking.cancel()
    async with asyncio.timeout(30):
        while await stack.metric("epd_router_requests_in_flight"):
            pass
    stopping = asyncio.create_task(stack.stop())
    stopping.add_done_callback(lambda _: stack.released.append("the end"))
    with pytest.raises(aiohttp.ClientConnectorError):
        async with asyncio.timeout(30):
            while True:
                with suppress(aiohttp.ServerDisconnectedError, ConnectionResetError):
                    await stack.request("GET", "/health")
    stack.encoder.resume.set()
    await stopping
    assert stack.released[0] == "encoder/1"


async def test_a_client_that_leaves_mid_stream_stops_decode(stack):
    stack.decode.stream(stack.ROLE, stack.token("Once"), "wait")
    response = await stack.session.post(stack.url + "/v1/chat/completions", json=stack.chat(stream=True))
    response.close()
    await eventually(lambda: stack.decode.aborted, "decode to see the disconnect")
    assert await stack.metric("epd_router_requests_total", status="499") == 1
