"""What the router makes of an engine's error event, and of the abort that an engine's middleware reports."""

import json

import aiohttp
import pytest
from aiohttp import web

from rig.stand_in_engine import ABORTED

CHAT, RESPONSES, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/responses", "/v1/audio/transcriptions"
TEXT = {"choices": [{"text": "Hi", "delta": {"content": "Hi"}}]}
FIRST_TOKEN = {
    CHAT: TEXT,
    "/v1/completions": TEXT,
    TRANSCRIPTIONS: TEXT,
    RESPONSES: {"type": "response.output_text.delta", "delta": "Hi"},
}
FAILED = {"error": {"message": "Out of luck", "type": "InternalServerError", "param": None, "code": 500}}
EVERY_ROUTE = pytest.mark.parametrize("path", FIRST_TOKEN)


async def ask(stack, path):
    if path == TRANSCRIPTIONS:
        form = aiohttp.FormData()
        form.add_field("file", b"a sound", filename="sound.wav")
        return await stack.request("POST", path, data=form)
    return await stack.request("POST", path, json=stack.chat(prompt="hello", input="hello", stream=True))


def as_middleware_sends(stack, error):
    return b"event: error\n" + stack.event(error)


def events_of(stack, response):
    events = response.body.removesuffix(stack.DONE).split(b"\n\n")[:-1]
    return [json.loads(event.partition(b"data: ")[2]) for event in events]


async def assert_counted(stack, capsys, status, reason):
    assert await stack.metric("epd_router_requests_total", status=str(status)) == 1
    assert await stack.metric("epd_router_requests_total") == 1
    assert await stack.metric("epd_router_engine_failures_total", role="decode", reason=reason) == 1
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [line["status"] for line in lines if line["message"] == "request"] == [status]


@EVERY_ROUTE
async def test_an_error_event_reaches_the_client_and_counts_as_an_error(stack, capsys, path):
    ending = [as_middleware_sends(stack, FAILED)] if path == RESPONSES else [FAILED, stack.DONE]
    stack.decode.stream(FIRST_TOKEN[path], *ending)
    token, last = events_of(stack, await ask(stack, path))
    assert (token, last["error"]) == (FIRST_TOKEN[path], FAILED["error"])
    await assert_counted(stack, capsys, 500, "engine_error")


@pytest.mark.parametrize("kind", ["error", "response.failed"])
async def test_the_error_events_of_the_responses_api_count_too(stack, capsys, kind):
    stack.decode.stream(FIRST_TOKEN[RESPONSES], {"type": kind, "response": {"status": "failed"}})
    assert events_of(stack, await ask(stack, RESPONSES))[-1]["type"] == "error"
    await assert_counted(stack, capsys, 502, "engine_error")


@EVERY_ROUTE
async def test_an_abort_after_the_first_token_ends_in_an_error_event(stack, capsys, path):
    stack.decode.stream(FIRST_TOKEN[path], as_middleware_sends(stack, ABORTED))
    token, last = events_of(stack, await ask(stack, path))
    assert (token, "(aborted)" in last["error"]["message"]) == (FIRST_TOKEN[path], True)
    await assert_counted(stack, capsys, 502, "aborted")


@EVERY_ROUTE
@pytest.mark.parametrize("is_stream", [False, True])
async def test_an_abort_before_the_first_token_goes_to_another_pod(start, path, is_stream):
    async def abort(request):
        return web.Response(status=503, body=json.dumps(ABORTED, separators=(",", ":")))

    stack = await start("decode", "decode2")
    faults = stack.decode2.faults = stack.decode.faults
    stack.decode.stream(as_middleware_sends(stack, ABORTED)) if is_stream else faults.append(abort)
    stack.decode.respond(text="whole")
    assert (await ask(stack, path)).json == {"text": "whole"}
    assert [len(engine.calls) for engine in stack.engines] == [1, 1]
    assert await stack.metric("epd_router_engine_failures_total", reason="aborted") == 1


async def test_a_response_that_only_mentions_an_error_is_no_error(stack):
    mentions = [stack.token(json.dumps(FAILED)), stack.token("", "stop") | {"metadata": FAILED}]
    stack.decode.stream(*mentions, stack.DONE)
    assert (await ask(stack, CHAT)).events == mentions
    assert await stack.metric("epd_router_requests_total", status="200") == 1
