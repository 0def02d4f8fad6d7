"""Requests to pools that are scaled to zero."""

import asyncio
import itertools

import pytest

from rig.wait import eventually

ROLES = ["encoder", "prefill", "decode"]
ORDERS = list(itertools.permutations(ROLES))
STRICT = {"encode": False, "prefill": False, "decode": False}


@pytest.fixture
def at_zero(start):
    async def at_zero(*empty, **config):
        stack = await start(**{"held_for": empty or ROLES, **config})
        for name in empty or ROLES:
            stack.set_ready(name, False)
        return stack

    return at_zero


async def queued(stack, request):
    asking = asyncio.create_task(request)
    await stack.waiting(1)
    return asking


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
async def test_the_first_engine_that_can_respond_does(at_zero, order):
    stack = await at_zero()
    asking = await queued(stack, stack.ask(stack.image(b"A"), stack.image(b"B")))
    assert await stack.demand() == {"pools": {"encoder": 2, "prefill": 1, "decode": 1}, "pods": {}}
    for name in order:
        stack.set_ready(name, True)
        if name != "encoder":
            break
        await stack.waiting(1)
    assert (await asking).text == name
    assert await stack.metric("epd_router_requests_waiting") == 0


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
async def test_without_fallbacks_it_waits_for_every_pool_and_keeps_those_that_have_started(at_zero, order):
    stack = await at_zero(fallback=STRICT)
    asking = await queued(stack, stack.ask(stack.image()))
    for name in order:
        await stack.waiting(1)
        assert (await stack.demand())["pools"] == dict.fromkeys(ROLES, 1)
        stack.set_ready(name, True)
    assert (await asking).route == "encode=remote,prefill=remote"


async def test_a_queue_for_one_pool_is_not_taken_for_another_s(at_zero):
    stack = await at_zero("decode", fallback=STRICT)
    asking = asyncio.gather(*(stack.ask() for _ in range(5)))
    await stack.waiting(5)
    assert (await stack.demand())["pools"] == {"encoder": 0, "prefill": 1, "decode": 5}
    stack.set_ready("decode", True)
    assert [response.status for response in await asking] == [200] * 5


@pytest.mark.parametrize("empty", ROLES)
async def test_another_engine_serves_at_once_and_the_empty_pool_is_asked_for(at_zero, empty):
    stack = await at_zero(empty)
    assert "fallback" in (await stack.ask(stack.image())).route
    assert (await stack.demand())["pools"][empty] > 0


async def test_nothing_waits_if_a_pool_that_is_not_started_on_demand_is_lacking_too(at_zero):
    stack = await at_zero("encoder", fallback=STRICT)
    stack.remove("decode")
    assert (await stack.ask(stack.image())).status == 503


async def test_a_whole_request_starts_prefill_only_if_decode_will_not_come(at_zero):
    for stack, pool in (await at_zero(), "decode"), (await at_zero(held_for=["prefill"]), "prefill"):
        asking = await queued(stack, stack.ask(n=2))
        assert (await stack.demand())["pools"] == {"encoder": 0, "prefill": 0, "decode": 1} | {pool: 1}
        stack.set_ready(pool, True)
        assert (await asking).text == pool


async def test_the_wait_ends_with_the_request_s_timeout(at_zero):
    response = await (await at_zero(limits={"request_timeout": 0.05})).ask()
    assert response.status == 504
    assert response.error == "No decode or prefill pod became ready in 0.05 s (router.limits.requestTimeout)"


@pytest.mark.parametrize("limits", [{"max_in_flight": 1}, {"max_total_size": 2000}])
async def test_waiting_requests_count_against_the_limits_until_their_client_leaves(at_zero, limits):
    stack = await at_zero(limits=limits)
    asking = await queued(stack, stack.ask(user="x" * 1000))
    assert (await stack.ask(user="x" * 1000)).status == 429
    asking.cancel()
    await stack.waiting(0)
    assert await stack.metric("epd_router_held_bytes") == await stack.metric("epd_router_requests_in_flight") == 0


async def test_a_request_that_an_engine_failed_gets_that_error_and_does_not_wait(at_zero):
    stack = await at_zero("prefill")
    stack.decode.refuse(500, "out of memory")
    assert (await stack.ask()).error == "out of memory"


async def test_a_request_that_the_last_pod_aborted_as_it_stopped_waits_for_the_next(start):
    stack = await start("decode", "decode2", held_for=["decode"])
    stack.set_ready("decode2", False)
    stack.decode.pause()
    asking = asyncio.create_task(stack.ask())
    await eventually(lambda: stack.decode.calls, "the call")
    stack.remove("decode")
    stack.decode.is_aborting = True
    stack.decode.resume.set()
    await stack.waiting(1)
    stack.set_ready("decode2", True)
    assert (await asking).text == "decode2"


async def test_the_models_are_waited_for_once_and_then_start_no_pool(at_zero):
    stack = await at_zero()
    asking = await queued(stack, stack.request("GET", "/v1/models"))
    assert (await stack.demand())["pools"] == {"encoder": 0, "prefill": 0, "decode": 1}
    stack.set_ready("decode", True)
    assert (await asking).json["data"] == [{"id": "qwen"}]
    stack.set_ready("decode", False)
    assert (await stack.request("GET", "/v1/models")).json["data"] == [{"id": "qwen"}]
    assert stack.decode.visits == ["/v1/models"]


async def test_tokenizing_waits_for_decode(at_zero):
    stack = await at_zero()
    asking = await queued(stack, stack.request("POST", "/tokenize", json={"prompt": "hello"}))
    stack.set_ready("decode", True)
    assert ((await asking).status, stack.decode.paths) == (200, ["/tokenize"])
