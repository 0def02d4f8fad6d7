"""The work that the operator scales each pool by."""

import asyncio
import io

import pytest

from epd_router.state import in_flight
from epd_router.state.in_flight import TICK, TICKS, Meter
from epd_simulator.traces import read_timings, read_trace
from rig.wait import eventually

IDLE = {"encoder": 0, "prefill": 0, "decode": 0}


class Clock:
    now = 1000 * TICK + 7

    def __call__(self):
        return self.now


@pytest.fixture
def short_memory(monkeypatch):
    """The mean is then over less time than a call to the router takes."""
    monkeypatch.setattr(in_flight, "TICK", 1000)


def test_a_meter_shows_work_at_once_remembers_it_briefly_and_then_is_exactly_zero():
    meter = Meter(clock := Clock())
    assert meter.level() == 0
    meter.add(3)
    assert meter.level() == 3
    clock.now += TICK // 100
    meter.add(-3)
    clock.now += 3 * TICK
    assert meter.level() == pytest.approx(0.03 / 4.01)
    clock.now += 2 * TICK
    assert meter.level() == 0


def test_a_meter_gives_the_mean_of_requests_that_no_look_ever_meets():
    meter = Meter(clock := Clock())
    for _ in range(100):
        for amount in 8, -8:
            meter.add(amount)
            clock.now += TICK // 10
    assert meter.level() == pytest.approx(4)


def test_steady_work_is_exact_after_any_time():
    meter = Meter(clock := Clock())
    meter.add(32)
    clock.now += 10**7 * TICKS * TICK + 13
    assert meter.level() == 32


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer a client's key"}])
async def test_only_the_operator_is_told(stack, headers):
    assert (await stack.request("GET", "/epd/demand", headers=headers)).status == 404
    assert await stack.demand() == {"pools": IDLE, "pods": {}}


async def test_a_request_between_two_looks_is_seen_in_the_pools_that_it_used(stack):
    await stack.ask()
    demand = await stack.demand()
    assert {role for role, amount in demand["pools"].items() if amount} == {"prefill", "decode"}
    assert demand["pods"] == {}


@pytest.mark.parametrize(
    ("role", "amount", "pods"),
    [
        ("encoder", 2, {"encoder": 2, "prefill": 1, "decode": 1}),
        ("prefill", 1, {"prefill": 1, "decode": 1}),
        ("decode", 1, {"decode": 1}),
    ],
)
async def test_each_pool_counts_only_its_own_stage(short_memory, stack, role, amount, pods):
    engine = getattr(stack, role)
    for _ in range(amount):
        engine.pause()
    asking = asyncio.create_task(stack.ask(stack.image(b"A"), stack.image(b"B"), stack.image(b"A")))
    await eventually(lambda: len(engine.calls) == amount, "the calls")
    assert await stack.demand() == {"pools": IDLE | {role: amount}, "pods": pods}
    assert await stack.metric("epd_router_pool_in_flight", role=role) == amount
    engine.resume.set()
    assert (await asking).status == 200
    assert await stack.demand() == {"pools": IDLE, "pods": {}}


@pytest.mark.parametrize(
    ("empty", "server", "pools"),
    [
        (["encoder"], "prefill", {"encoder": 2, "prefill": 1}),
        (["encoder", "prefill"], "decode", {"encoder": 2, "prefill": 1, "decode": 1}),
        (["decode"], "prefill", {"prefill": 1, "decode": 1}),
    ],
)
async def test_work_that_another_engine_does_counts_for_the_empty_pool(short_memory, stack, empty, server, pools):
    stack.remove(*empty)
    (engine := getattr(stack, server)).pause()
    asking = asyncio.create_task(stack.ask(stack.image(b"A"), stack.image(b"B")))
    await eventually(lambda: engine.calls, "the call")
    assert (await stack.demand())["pools"] == IDLE | pools
    asking.cancel()
    await eventually(lambda: engine.aborted, "the engine to see the disconnect")
    assert (await stack.demand())["pools"] == IDLE


async def test_a_stream_counts_for_decode_alone_and_for_its_pod_after_that_has_left(short_memory, stack):
    stack.remove("encoder", "prefill")
    stack.decode.stream(stack.ROLE, stack.token("Once"), "wait", stack.token("", "stop"), stack.DONE)
    async with stack.session.post(f"{stack.url}/v1/chat/completions", json=stack.chat(stack.image(), stream=True)) as r:
        stack.remove("decode")
        assert await stack.demand() == {"pools": IDLE | {"decode": 1}, "pods": {"decode": 1}}
        stack.decode.resume.set()
        await r.read()
    assert await stack.demand() == {"pools": IDLE, "pods": {}}


async def test_a_known_item_is_no_work_for_the_encoder(short_memory, stack):
    await stack.ask(stack.image())
    stack.prefill.pause()
    asking = asyncio.create_task(stack.ask(stack.image()))
    await eventually(lambda: len(stack.prefill.calls) == 2, "the second call")
    assert (await stack.demand())["pools"] == IDLE | {"prefill": 1}
    stack.prefill.resume.set()
    assert (await asking).route == "encode=cached,prefill=remote"


async def test_a_text_request_is_no_work_for_an_empty_encoder_pool(stack):
    stack.remove("encoder")
    assert (await stack.ask()).status == 200
    assert (await stack.demand())["pools"]["encoder"] == 0


async def test_a_canary_is_on_its_pod_and_is_no_pool_s_work(stack):
    stack.encoder.pause()
    await stack.verification()
    await eventually(lambda: stack.encoder.calls, "a canary")
    assert await stack.demand() == {"pools": IDLE, "pods": {"encoder": 1}}
    stack.encoder.resume.set()
    await stack.verified_as("verified")
    assert (await stack.demand())["pools"] == IDLE


async def test_work_is_summed_in_tokens_without_what_caches_save_and_speeds_come_once_learned(stack):
    async def work():
        return (await stack.demand("workload"))["workload"]

    assert await stack.demand("timings") == {"timings": None}
    parts = stack.image(), {"type": "text", "text": "word " * 2000}
    await stack.ask(*parts)
    first = await work()
    await stack.ask(*parts)
    both = await work()
    assert (both["requests"], both["late"], both["encode"]) == (2, 0, pytest.approx(first["encode"]))
    assert first["encode"] > 0 and 1500 < first["prefill"] <= both["prefill"] < 1.2 * first["prefill"]
    assert 0 < first["embeddings"] == both["embeddings"] and 1500 < first["kv"] <= both["kv"] < 1.2 * first["kv"]
    assert both["context"] > first["context"] > 1500
    assert (await stack.demand("timings"))["timings"]["speeds"]["decode"]["step"] > 0


async def test_kv_cache_that_only_decode_has_is_work_for_prefill_and_none_for_the_links(stack):
    text = {"type": "text", "text": "word " * 2000}
    stack.set_ready("prefill", False)
    await stack.ask(text)
    first = (await stack.demand("workload"))["workload"]
    stack.set_ready("prefill", True)
    await stack.ask(text)
    both = (await stack.demand("workload"))["workload"]
    assert len(stack.prefill.calls) == 1
    assert both["prefill"] > 1.5 * first["prefill"]
    assert 1500 < first["kv"] <= both["kv"] < 1.2 * first["kv"]


async def test_a_plan_reads_sizes_and_timings_from_the_log_which_has_no_content(stack, capsys):
    for _ in range(3):
        stack.decode.stream(stack.ROLE, *map(stack.token, "abc"), stack.token("", "stop"), stack.DONE)
        await stack.ask(stack.image(), {"type": "text", "text": "secret " * 900}, stream=True)
    await stack.stop()
    parts = []
    await eventually(lambda: parts.append(capsys.readouterr().err) or "timings" in parts[-1], "the router's last line")
    log = "".join(parts)
    rows, timings = (read(io.BufferedReader(io.BytesIO(log.encode()))) for read in (read_trace, read_timings))
    assert ([len(row.items) for row in rows], [row.cached > 0 for row in rows]) == ([1, 0, 0], [False, True, True])
    assert all(row.prompt and row.output for row in rows)
    assert (timings.calls > 0, "secret" in log) == (True, False)
