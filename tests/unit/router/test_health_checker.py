"""Engines that hang while they look healthy, and those that are only slow."""

import asyncio
from contextlib import closing

import pytest

from epd_router.api.request import Call
from epd_router.engine_client.client import EngineClient
from epd_router.monitors.health_checker import HealthChecker
from rig.wait import eventually

QUICK = {"stall_timeout": 0.4}


@pytest.mark.parametrize("role", ["encoder", "prefill", "decode"])
async def test_a_hung_engine_is_passed_over_and_ejected_until_it_runs_again(start, role):
    stack = await start(limits=QUICK)
    engine = getattr(stack, role)
    engine.pause()
    engine.loop_runs = False
    for image in b"A", b"B":
        response = await stack.ask(stack.image(image))
        assert (response.status, "fallback" in response.route, len(engine.calls)) == (200, True, 1)
    await eventually(lambda: engine.aborted, "the engine to see the disconnect")
    assert await stack.metric("epd_router_fallbacks_total", reason="stalled") == 1
    assert await stack.metric("epd_router_pods_left_out") == 1

    engine.loop_runs = True
    async with asyncio.timeout(30):
        while await stack.metric("epd_router_pods_left_out"):
            pass
    assert (await stack.ask(stack.image(b"C"))).route == "encode=remote,prefill=remote"


async def test_a_stream_whose_engine_hangs_ends_in_an_error_event(start):
    stack = await start("decode", limits=QUICK)
    stack.decode.stream(stack.ROLE, stack.token("Once"), "wait")
    stack.decode.loop_runs = False
    assert "stalled" in (await stack.ask(stream=True)).events[-1]["error"]["message"]
    refused = await stack.ask()
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")


async def test_keep_alive_comments_hide_no_stall(start):
    stack = await start("decode", limits=QUICK)

    async def comments(request):
        stream = await stack.decode._stream(request, [stack.ROLE, stack.token("Once")])
        while True:
            await stream.write(b": keep-alive\n\n")
            await stack.request("GET", "/health")

    stack.decode.faults.append(comments)
    stack.decode.loop_runs = False
    assert b"(stalled)" in (await stack.ask(stream=True)).body


async def test_one_lost_connection_ends_no_call_to_an_engine_that_responds(stack):
    client, endpoints = EngineClient(lambda _: False), stack.router.endpoints
    [decode] = [engine for engine in endpoints.usable if engine.role == "decode"]
    stack.decode.pause()
    asking = asyncio.create_task(client.call(decode, Call("/v1/completions", [b"{}"])))
    await eventually(lambda: stack.decode.calls, "the call")
    client.unreachable.add(decode)
    watching = asyncio.create_task(HealthChecker(client, endpoints, 0.4).watch())
    await eventually(lambda: stack.decode.probes and not endpoints.ejected, "the pod to be probed and taken back")
    stack.decode.resume.set()
    assert "choices" in (await asking).fields
    watching.cancel()
    client.close_idle(older_than=0)


async def test_a_connection_that_was_left_with_much_unread_is_not_used_again(stack):
    client = EngineClient(lambda _: False)
    [decode] = [engine for engine in stack.router.endpoints.usable if engine.role == "decode"]
    stack.decode.stream(stack.token("Once"), "wait")
    with closing(await client.open(decode, Call("/v1/completions", [b"{}"]))):
        [connection] = client._busy
        connection.data_received(b"%x\r\n%b\r\n0\r\n\r\n" % (70_000, bytes(70_000)))
    async with asyncio.timeout(30):
        assert "choices" in (await client.call(decode, Call("/v1/completions", [b"{}"]))).fields
    client.close_idle(older_than=0)


@pytest.mark.parametrize("drains", [False, True])
async def test_a_long_silent_response_from_an_engine_that_runs_is_waited_for(start, drains):
    stack = await start("decode", limits=QUICK)
    stack.decode.drains = drains
    stack.decode.pause()
    asking = asyncio.create_task(stack.ask())
    await eventually(lambda: stack.decode.probes > 2, "more than the stall timeout to pass")
    stack.decode.resume.set()
    assert ((await asking).text, len(stack.decode.calls)) == ("decode", 1)


async def test_a_client_that_reads_slowly_slows_its_engine_and_is_no_stall(start):
    stack, sent = await start("decode"), []

    def endless():
        while True:
            sent.append(1)
            yield stack.token("x" * 100_000)

    stack.decode.faults.append(lambda request: stack.decode._stream(request, endless()))
    async with stack.session.post(stack.url + "/v1/chat/completions", json=stack.chat(stream=True)) as response:
        counts = [-1]
        await eventually(lambda: counts.append(len(sent)) or counts[-5:] == [len(sent)] * 5, "the engine to be held up")
        held_at = len(sent)
        assert held_at < 1000
        while len(sent) == held_at:
            await response.content.readany()
