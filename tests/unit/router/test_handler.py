"""API keys, the bounds on bodies, and what is said of each request."""

import asyncio
import json

import aiohttp
import pytest

from epd_router.server import api_keys
from rig.wait import eventually

CHAT = "/v1/chat/completions"


async def test_keys_guard_every_route_but_the_probes_and_change_without_a_restart(start, tmp_path, monkeypatch):
    monkeypatch.setattr(api_keys, "REREAD_AFTER", 0)
    (file := tmp_path / "keys").write_bytes(b"first\r\n\n  second \n")
    stack = await start("decode", api_keys_file=str(file))

    async def status(authorization, path="/v1/models"):
        return (await stack.request("GET", path, headers={"Authorization": authorization})).status

    tried = ["Bearer first", "bearer second", "Bearer firs", "Bearer ", "", "Basic first", "Bearer é", "first"]
    assert [await status(one) for one in tried] == [200, 200] + [401] * 6
    assert [await status("", path) for path in ("/health", "/ready", "/metrics", "/other")] == [200, 200, 200, 401]
    refused = await stack.ask()
    assert (refused.status, refused.headers["WWW-Authenticate"], stack.decode.calls) == (401, "Bearer", [])

    file.write_text("third")
    assert [await status("Bearer first"), await status("Bearer third")] == [401, 200]
    for remove in lambda: file.write_text("\n"), file.unlink:
        remove()
        assert [await status("Bearer third"), await status("Bearer ")] == [401, 401]


async def test_all_requests_together_hold_a_bounded_size_until_their_responses_begin(start):
    stack = await start("decode", limits={"max_total_size": 100_000, "max_body_size": 100_000})
    large = stack.image(bytes(45_000))
    stack.decode.stream("wait", stack.ROLE, stack.token("Once"), b": ping\n\n", "wait", stack.DONE)
    first = asyncio.create_task(stack.session.post(stack.url + CHAT, json=stack.chat(large, stream=True)))
    await eventually(lambda: stack.decode.calls, "the first request")
    body = json.dumps(stack.chat(large)).encode()
    for chunked in None, True:
        refused = await stack.request("POST", CHAT, data=body, chunked=chunked)
        assert (refused.status, "maxTotalSize" in refused.error) == (429, True)
    assert (await stack.ask()).status == 200

    stack.decode.resume.set()
    stack.decode.resume.clear()
    async with await first:
        assert (await stack.metric("epd_router_held_bytes"), (await stack.ask(large)).status) == (0, 200)


@pytest.mark.parametrize(
    ("value", "status"),
    [
        pytest.param(b"[" * 127 + b"]" * 127, 200, id="deep"),
        pytest.param(b"[" * 128 + b"]" * 128, 400, id="too deep"),
        pytest.param(b"[" + b"[]," * 600_000 + b"[]]", 413, id="too many"),
    ],
)
async def test_json_has_bounds_of_its_own(stack, value, status):
    assert (await stack.request("POST", CHAT, data=b'{"messages":[],"mine":%b}' % value)).status == status


async def test_what_a_small_body_costs_to_read_is_bounded(start):
    stack = await start("decode", limits={"max_total_size": 2 << 20})
    many = await stack.ask(*[{}] * 9000)
    assert (many.status, "messages and parts" in many.error) == (400, True)
    heavy = await stack.ask(mine=[[]] * 50_000)
    assert (heavy.status, "maxTotalSize" in heavy.error) == (413, True)


async def test_json_under_another_type_is_refused_as_by_vllm(stack):
    response = await stack.request("POST", CHAT, data=json.dumps(stack.chat()), headers={"Content-Type": "text/plain"})
    assert (response.status, "Content-Type" in response.error) == (400, True)


async def test_a_byte_order_mark_is_accepted_as_by_vllm(stack):
    assert (await stack.request("POST", CHAT, data=json.dumps(stack.chat()).encode("utf-8-sig"))).text == "decode"


async def test_a_large_response_that_is_not_read_holds_its_place_only_until_the_deadline(start):
    stack = await start("decode", limits={"request_timeout": 2})
    stack.decode.respond(choices=[], large="x" * (16 << 20))
    async with stack.session.post(stack.url + CHAT, json=stack.chat()) as response, asyncio.timeout(30):
        while not await stack.metric("epd_router_requests_total"):
            pass
        assert await stack.metric("epd_router_requests_total", status="504") == 1
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_an_items_id_is_the_one_that_users_disks_know_it_by(start):
    stack = await start("decode")
    for salt in "a" * 5000, "b" * 5000, None:
        await stack.ask(stack.image(bytes(10_000)), stack.image(b"short"), cache_salt=salt)
    ids = [[part["uuid"][:16] for part in call["messages"][0]["content"]] for call in stack.decode.calls]
    assert len({*ids[0], *ids[1], *ids[2]}) == 6
    assert ids[2] == ["30520271fc6e60fc", "248e42f88d262eff"]


@pytest.mark.parametrize(
    ("headers", "fields", "passed", "shown"),
    [({"X-Request-Id": "r1"}, {"request_id": "r2"}, "r1", "r1"), ({}, {"request_id": "r2"}, None, "r2")],
)
async def test_a_requests_id_and_trace_reach_every_engine_its_response_and_the_log(
    stack, capsys, headers, fields, passed, shown
):
    stats = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    response = await stack.request("POST", CHAT, json=stack.chat(stack.image(), **fields), headers=headers | stats)
    seen = {(engine.headers[0].get("X-Request-Id"), engine.headers[0]["traceparent"]) for engine in stack.engines}
    assert (seen, response.headers["X-Request-Id"]) == ({(passed, stats["traceparent"])}, shown)
    line = json.loads(capsys.readouterr().err)
    assert (line["id"], line["status"], line["route"]) == (shown, 200, response.route)
    assert line["engines"] == {"prefill": "prefill", "decode": "decode"}


async def test_a_request_without_an_id_gets_one(stack):
    response = await stack.ask()
    assert {engine.headers[0]["X-Request-Id"] for engine in stack.engines[1:]} == {response.headers["X-Request-Id"]}


async def test_a_recomputation_behind_a_stream_is_counted(stack):
    last = stack.token("!", "stop") | {"kv_transfer_params": {"epd_report": {"failure": "peer_lost"}}}
    stack.decode.stream(stack.ROLE, stack.token("Hi"), last, stack.DONE)
    assert (await stack.ask(stream=True)).text == "Hi!"
    assert await stack.metric("epd_router_fallbacks_total", stage="prefill", reason="peer_lost") == 1
