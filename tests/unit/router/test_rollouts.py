"""Pods, and routers, that come and go while requests are in flight."""

import asyncio
from urllib.parse import urlsplit

import pytest

from epd_router.scheduling import scheduler
from epd_router.server import handler
from rig.wait import eventually

STRICT = {"encode": False, "prefill": False, "decode": False}


async def ask_while_leaving(stack, waiting, leaving, joining=()):
    """The request has chosen among the pods that are not joining, and waits in a call while they change."""
    for name in joining:
        stack.set_ready(name, False)
    waiting.pause()
    asking = asyncio.create_task(stack.ask(stack.image()))
    await eventually(lambda: waiting.calls, "the call")
    for name in joining:
        stack.set_ready(name, True)
    stack.remove(leaving)
    waiting.resume.set()
    return await asking


@pytest.mark.parametrize(("waiting", "leaving"), [("encoder", "prefill"), ("encoder", "decode"), ("prefill", "decode")])
async def test_a_pod_that_leaves_before_its_turn_is_replaced_and_no_work_is_repeated(start, waiting, leaving):
    stack = await start("encoder", "prefill", "decode", f"{leaving}2", fallback=STRICT)
    response = await ask_while_leaving(stack, getattr(stack, waiting), leaving, [f"{leaving}2"])
    assert (response.status, response.route) == (200, "encode=remote,prefill=remote")
    assert [len(engine.calls) for engine in stack.engines] == [engine.name != leaving for engine in stack.engines]
    assert await stack.metric("epd_router_engine_failures_total") == 0
    assert (await stack.demand())["pods"] == {}


async def test_when_the_last_old_decode_pod_leaves_the_request_starts_over_on_new_pods(start):
    new = "encoder2", "prefill2", "decode2"
    stack = await start("encoder", "prefill", "decode", *new, fingerprints=dict.fromkeys(new, "new"), fallback=STRICT)
    response = await ask_while_leaving(stack, stack.prefill, "decode", new)
    assert (response.text, response.route, stack.decode.calls) == ("decode2", "encode=remote,prefill=remote", [])
    assert {"encoder/1", "prefill/1"} <= set(stack.released)


async def test_a_pod_that_has_left_is_still_called_if_no_other_may_serve(start):
    stack = await start(fallback=STRICT)
    assert (await ask_while_leaving(stack, stack.prefill, "decode")).text == "decode"


async def test_an_encoder_that_fails_as_it_leaves_gives_way_to_one_that_has_joined(start):
    stack = await start("encoder", "encoder2", "decode", fallback=STRICT)
    stack.encoder.is_aborting = True
    response = await ask_while_leaving(stack, stack.encoder, "encoder", ["encoder2"])
    assert (response.route, len(stack.encoder2.calls)) == ("encode=remote,prefill=local", 1)


async def test_pods_that_abort_as_they_leave_use_up_no_tries(start):
    stack = await start("decode", "decode2", "decode3")
    for engine in stack.engines:
        engine.pause()
    asking = asyncio.create_task(stack.ask())
    staying = list(stack.engines)
    while staying:
        await eventually(lambda: any(engine.calls for engine in staying), "the next call")
        staying.remove(called := next(engine for engine in staying if engine.calls))
        if staying:
            called.is_aborting = True
            stack.remove(called.name)
        called.resume.set()
    assert (await asking).text == called.name


@pytest.mark.parametrize(("fallback", "spills"), [({}, True), ({"prefill": False}, False)])
async def test_the_first_new_decode_pod_shares_the_load_with_the_old_ones(start, fallback, spills):
    new = {"prefill": "new", "decode": "new"}
    stack = await start("prefill", "decode", "decode2", "decode3", fingerprints=new, fallback=fallback)
    decoders, margin = stack.engines[1:], scheduler.FALLBACK_MARGINS["prefill"]
    for engine in decoders * 20:
        engine.pause()
    asking = asyncio.gather(*(stack.ask() for _ in range(margin + 9)))
    await eventually(lambda: sum(len(engine.calls) for engine in decoders) == margin + 9, "every request")
    assert [len(engine.calls) for engine in decoders] == ([margin + 3, 3, 3] if spills else [margin + 9, 0, 0])
    for engine in decoders:
        engine.resume.set()
    assert {response.status for response in await asking} == {200}


async def test_pods_from_before_a_pool_was_added_lack_nothing(start):
    stack = await start("decode", roles=["encoder", "prefill", "decode"], fallback=STRICT, shared_storage=True)
    stack.annotate("decode", pools="decode")
    assert (await stack.ask(stack.image())).route == "encode=local,prefill=local"
    assert not {"ec_transfer_params", "kv_transfer_params"} & stack.decode.calls[0].keys()


async def test_pods_from_before_a_pool_was_removed_go_on_using_it(start):
    stack = await start(roles=["decode"])
    stack.annotate("encoder", "prefill", "decode", pools="encoder,prefill,decode")
    assert (await stack.ask(stack.image())).route == "encode=remote,prefill=remote"


async def test_mooncake_pods_get_no_bundled_parameters_from_a_router_that_has_moved_on(start):
    stack = await start(shared_storage=True)
    stack.annotate("encoder", "prefill", "decode", encoder_connector="mooncake")
    stack.remove("prefill")
    assert (await stack.ask(stack.image())).route == "encode=fallback,prefill=fallback"
    assert (stack.encoder.calls, "ec_transfer_params" in stack.decode.calls[0]) == ([], False)


async def test_a_stopping_router_responds_on_each_open_connection_once_more_and_says_that_it_closes(start, monkeypatch):
    monkeypatch.setattr(handler, "QUIET", 60)
    stack = await start("decode")
    stack.decode.stream(stack.ROLE, stack.token("Once"), "wait", stack.token(" more", "stop"), stack.DONE)
    async with stack.session.post(f"{stack.url}/v1/chat/completions", json=stack.chat(stream=True)) as begun:
        assert (await stack.ask()).status == 200  # on a second connection, which is then idle
        stopping = asyncio.create_task(stack.stop())
        await until_refused(stack)
        stack.decode.resume.set()
        assert (await begun.read()).endswith(stack.DONE)
    for stream in True, False:
        response = await stack.ask(stream=stream)
        assert (response.text, response.headers["Connection"]) == ("decode", "close")
    await asyncio.wait_for(stopping, 30)


async def test_an_idle_connection_does_not_keep_a_router_from_stopping(start, monkeypatch):
    monkeypatch.setattr(handler, "QUIET", 0.05)
    stack = await start("decode")
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(stack.url).port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: router\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    await asyncio.wait_for(stack.stop(), 30)
    assert await reader.read() == b""
    writer.close()


async def until_refused(stack):
    async with asyncio.timeout(30):
        while True:
            try:
                _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(stack.url).port)
            except ConnectionError:
                return
            writer.close()
