"""Pods that sleep, and the routes that put them to sleep."""

import asyncio

import pytest
from yarl import URL

from rig.wait import eventually

ROLES = ["encoder", "prefill", "decode"]
ASLEEP = "The cluster is asleep, or still waking (spec.state)"
DEVELOPMENT = ["sleep", "wake_up", "is_sleeping", "collective_rpc", "start_profile", "stop_profile", "server_info"]
SPELLINGS = [
    *("/{}", "/{}/", "//{}", "/{}?level=2", "/v1/../{}", "/v1/models/../../{}", "/v1/chat/completions/../../../{}"),
    *("/v1/models/%2e%2e/%2e%2e/{}", "/v1/models%2f..%2f..%2f{}", "/v1/completions;/../../{}", "/tokenize%0d%0a/{}"),
]


@pytest.mark.parametrize("config", [{}, {"held_for": ROLES}, {"fallback": {"decode": False}}])
async def test_a_sleeping_cluster_says_so_at_once_and_serves_when_it_has_woken(start, config):
    stack = await start(**config)
    stack.annotate(*ROLES, asleep="1")
    for response in await stack.ask(stack.image()), await stack.request("GET", "/v1/models"):
        assert (response.status, response.error) == (503, ASLEEP)
    assert (await stack.verification()).json["state"] == "pending"
    assert not any((await stack.demand())["pools"].values())
    assert not any(engine.visits for engine in stack.engines)
    for name in ROLES:
        stack.wake(name)
    assert (await stack.ask(stack.image())).route == "encode=remote,prefill=remote"


async def test_pods_that_are_awake_serve_beside_one_that_is_not(start):
    stack = await start("decode", "decode2")
    stack.annotate("decode", asleep="2")
    assert {(await stack.ask()).text for _ in range(8)} == {"decode2"}


@pytest.mark.parametrize("role", ["encoder", "prefill"])
async def test_a_request_under_way_calls_no_pod_that_has_fallen_asleep(stack, role):
    (engine := getattr(stack, role)).pause()
    asking = asyncio.create_task(stack.ask(stack.image()))
    await eventually(lambda: engine.calls, "the call")
    stack.annotate(*ROLES, asleep="1")
    engine.resume.set()
    assert (await asking).error == ASLEEP
    assert not stack.decode.visits
    assert len(stack.released) == len(stack.encoder.calls) + len(stack.prefill.calls) == 1 + ROLES.index(role)
    assert await stack.metric("epd_router_engine_failures_total") == 0


async def test_a_request_under_way_goes_through_pods_that_still_drain_and_a_new_one_is_refused(stack):
    stack.encoder.pause()
    asking = asyncio.create_task(stack.ask(stack.image()))
    await eventually(lambda: stack.encoder.calls, "the call")
    stack.annotate(*ROLES, asleep="draining-1")
    assert (await stack.ask()).error == ASLEEP
    assert (await stack.demand())["pods"]["decode"] == 1
    stack.encoder.resume.set()
    assert (await asking).route == "encode=remote,prefill=remote"


async def test_a_marked_pod_that_has_died_does_not_make_the_cluster_asleep(start):
    stack = await start("decode")
    stack.annotate("decode", asleep="1")
    stack.set_ready("decode", False)
    assert (await stack.ask()).error == "No engine can answer (no_pod)"


async def test_a_canary_under_way_calls_no_pod_that_has_fallen_asleep(stack):
    stack.encoder.pause()
    await stack.verification()
    await eventually(lambda: stack.encoder.calls, "a canary")
    stack.annotate(*ROLES, asleep="1")
    stack.prefill.visits.clear()  # the other link's canary may have come first
    stack.encoder.resume.set()
    await eventually(lambda: stack.released_by("encoder"), "the canary to end")
    assert not stack.prefill.visits


async def test_a_silent_call_on_a_sleeping_pod_finishes_and_the_pod_is_not_probed(start):
    stack = await start("decode", "decode2", limits={"stall_timeout": 0.2})
    asking = []
    for engine in stack.engines:
        engine.pause()
    for count in 1, 2:
        asking.append(asyncio.create_task(stack.ask()))
        await eventually(lambda count=count: sum(len(one.calls) for one in stack.engines) == count, "the call")
    stack.annotate("decode", asleep="1")
    probes = stack.decode.probes
    await eventually(lambda: stack.decode2.probes >= probes + 3, "its neighbour to be probed")
    assert (await stack.demand())["pods"]["decode"] == 1
    for engine in stack.engines:
        engine.resume.set()
    assert {response.text for response in await asyncio.gather(*asking)} == {"decode", "decode2"}
    assert stack.decode.probes == probes


async def test_a_waiting_request_is_told_when_the_cluster_falls_asleep(start):
    stack = await start("encoder", "decode", held_for=["decode"])
    stack.set_ready("decode", False)
    asking = asyncio.create_task(stack.ask())
    await stack.waiting(1)
    stack.annotate("encoder", asleep="1")
    assert (await asking).error == ASLEEP


async def test_a_sleeping_pod_that_is_gone_is_forgotten(start):
    stack = await start("decode")
    stack.annotate("decode", asleep="1")
    stack.remove("decode")
    assert (await stack.ask()).error == "No engine can answer (no_pod)"


@pytest.mark.parametrize("route", DEVELOPMENT)
async def test_development_routes_cannot_be_reached(stack, route):
    for spelling in SPELLINGS:
        for method in "GET", "POST":
            url = URL(stack.url + spelling.format(route), encoded=True)
            async with stack.session.request(method, url, json=stack.chat()) as response:
                assert response.status == 404, url
    assert not any(engine.visits for engine in stack.engines)
    rewrites = {"X-Original-URL": f"/{route}", "X-Forwarded-Prefix": f"/{route}"}
    await stack.request("POST", f"/v1/chat/completions?/../../../{route}", json=stack.chat(), headers=rewrites)
    assert stack.decode.visits == ["/v1/chat/completions"]
    assert not any(name in stack.decode.headers[0] for name in rewrites)
