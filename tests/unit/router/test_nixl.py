"""The router's part when vLLM's NixlConnector moves the KV cache."""

import asyncio

import pytest

from rig.wait import eventually


@pytest.fixture
def nixl(start):
    async def nixl(*names, **config):
        stack = await start(*names, **config)
        for engine in stack.engines:
            engine.speaks_nixl = True
        return stack

    return nixl


def freed(*engines):
    """The pages named in requests for a model that nobody serves, which vLLM refuses and then has prefill free."""
    calls = [call for engine in engines for call in engine.calls if call["model"] != "qwen"]
    return [call["kv_transfer_params"]["remote_request_id"] for call in calls]


@pytest.mark.parametrize("stream", [False, True])
async def test_decode_gets_what_prefill_returned_and_nothing_else(nixl, stream):
    stack = await nixl()
    response = await stack.ask(stack.image(), stream=stream)
    assert (response.text, response.route) == ("decode", "encode=remote,prefill=remote")
    assert [call["kv_transfer_params"] for call in stack.decode.calls] == [
        {
            "do_remote_prefill": True,
            "remote_engine_id": "e",
            "remote_request_id": "prefill/1",
            "remote_host": "127.0.0.1",
            "remote_port": 1,
            "remote_block_ids": [[7]],
            "remote_prefill_cached_tokens": 3,
        }
    ]
    assert stack.released_by("prefill") == []


async def test_half_a_handoff_never_reaches_decode(nixl):
    stack = await nixl()
    stack.prefill.respond(choices=[], kv_transfer_params={"do_remote_prefill": True, "remote_engine_id": "e"})
    assert (await stack.ask()).route == "encode=none,prefill=fallback"
    assert "kv_transfer_params" not in stack.decode.calls[0]


async def test_pages_are_freed_when_decode_refuses_the_request(nixl):
    stack = await nixl()
    stack.decode.refuse(400)
    stack.decode.refuse(404)
    assert (await stack.ask()).status == 400
    await eventually(lambda: freed(stack.decode) == ["prefill/1"], "the release")


async def test_another_decode_engine_frees_the_pages_of_one_that_cannot_be_reached(nixl):
    stack = await nixl("prefill", "decode", "decode2")
    for engine in stack.decode, stack.decode2:
        engine.pause()
    # With a request held on one engine, the next tries the other first.
    queued = asyncio.create_task(stack.ask())
    await eventually(lambda: stack.decode.calls or stack.decode2.calls, "the first request")
    idle, busy = sorted((stack.decode, stack.decode2), key=lambda engine: len(engine.calls))
    await stack.unplug(idle.name)
    assert (await stack.ask()).route == "encode=none,prefill=remote"
    assert await eventually(lambda: freed(busy), "the release") == ["prefill/2"]
    busy.resume.set()
    await queued


async def test_pages_that_decode_may_be_reading_are_not_freed(nixl):
    stack = await nixl()
    stack.decode.pause()
    asking = asyncio.create_task(stack.ask())
    await eventually(lambda: stack.decode.calls, "the call")
    asking.cancel()
    await eventually(lambda: stack.decode.aborted, "the abort")
    stack.decode.refuse(400)
    await stack.ask()
    assert await eventually(lambda: freed(stack.decode), "the second request's release") == ["prefill/2"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_read_is_computed_by_decode_and_reported(nixl, stream):
    stack = await nixl()
    if stream:
        stack.decode.stream(stack.ROLE, {"error": {"message": "Internal server error", "code": 500}}, stack.DONE)
    else:
        stack.decode.refuse(500)
    response = await stack.ask(stack.image(), stream=stream)
    assert (response.text, response.route) == ("decode", "encode=remote,prefill=fallback")
    assert await stack.metric("epd_router_fallbacks_total", stage="prefill", reason="pages_lost") == 1


async def test_a_failed_read_without_fallback_is_503(nixl):
    stack = await nixl(fallback={"prefill": False})
    stack.decode.refuse(500)
    response = await stack.ask()
    assert (response.status, "pages_lost" in response.error) == (503, True)


async def test_a_second_decode_pod_is_tried_before_prefill_is_blamed(nixl):
    stack = await nixl("prefill", "decode", "decode2", fallback={"prefill": False})
    stack.decode.refuse(500)
    for number in range(200):  # a new prompt goes to any idle pod
        response = await stack.ask(f"question {number}")
        assert (response.text, response.route) == ("decode2", "encode=none,prefill=remote")
        if stack.decode.calls:
            break
    assert stack.decode.calls


async def test_prefill_stands_in_when_the_fault_was_decodes_after_all(nixl):
    stack = await nixl()
    for _ in range(3):
        stack.decode.refuse(500)
    response = await stack.ask()
    assert (response.text, response.route) == ("prefill", "encode=none,prefill=fallback")
