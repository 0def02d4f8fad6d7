"""Steps that compute nothing. Each wait is made so long here that only its proper cause can end it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

from epd_connector.vllm_adapter import pace
from rig.scripted_cluster import Image
from rig.wait import until

PROMPT = list(range(100, 170))
WAKE_UP = EngineCoreRequestType.WAKEUP, None


@pytest.fixture
def cluster(synchronous_cluster):
    return synchronous_cluster


def built_in_a_core(build):
    """vLLM's own constructor runs up to where it would call the API server, and `build` is called there."""
    core, built = EngineCoreProc.__new__(EngineCoreProc), []

    def in_place_of_the_handshake(*_):
        built.append(build())
        raise InterruptedError

    core._perform_handshakes = in_place_of_the_handshake
    with pytest.raises(InterruptedError):
        core.__init__(None, True, "", None, False)
    return core, built[0]


def start_in_a_core(cluster, role):
    core, engine = built_in_a_core(lambda: cluster.start(role))
    core.scheduler = engine.scheduler
    return core, engine


def take_a_lease(cluster, engine, role, name):
    return cluster.encode(engine, Image(name)) if role == "encoder" else cluster.prefill(engine, PROMPT)


@pytest.mark.parametrize("role", ["encoder", "prefill"])
def test_a_producer_that_only_holds_a_lease_rests_until_it_is_sent_something(cluster, monkeypatch, role):
    core, engine = start_in_a_core(cluster, role)
    take_a_lease(cluster, engine, role, "first")
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as loop:
        patch.setattr(pace, "LONGEST_REST", 60)
        loop.submit(engine.step).result(30)  # the workers hear at once of the request's end, and so of its lease
        loop.submit(take_a_lease, cluster, engine, role, "second").result(30)  # nor does a request wait
        loop.submit(engine.step).result(30)

        resting = loop.submit(engine.step)
        until(lambda: core.input_queue.not_empty._waiters, "the engine to rest")
        core.input_queue.put(WAKE_UP)
        resting.result(30)
    assert core.input_queue.get_nowait() == WAKE_UP
    engine.end_leases()


def test_an_idle_consumer_runs_a_request_in_its_second_step(cluster, monkeypatch):
    monkeypatch.setattr(pace, "PATIENCE", 60)
    (_, prefill), (_, decode) = (start_in_a_core(cluster, role) for role in ("prefill", "decode"))
    offers = cluster.encode(cluster.start("encoder"), image := Image("quick"))

    def two_steps(engine, **params):
        request = engine.add(cluster.request(image, PROMPT, max_tokens=1, ec=offers, **params))
        engine.step()
        engine.step()
        return engine.finished[request.request_id]

    ticket = two_steps(prefill, kv={"do_remote_decode": True}).kv_transfer_params
    prefill.step()
    assert decode.prompt_tokens_run[two_steps(decode, kv=ticket).request_id] == 1
    assert not prefill.encoded


@pytest.mark.parametrize(
    ("data", "pipeline", "running", "waits"), [(1, 1, 0, True), (2, 1, 0, False), (1, 2, 0, False), (1, 1, 1, False)]
)
def test_a_worker_waits_only_where_that_holds_up_no_other_work(data, pipeline, running, waits):
    config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=data, pipeline_parallel_size=pipeline))
    core, built = built_in_a_core(lambda: pace.Pace(config))
    core.scheduler = SimpleNamespace(running=["a request"] * running)
    assert bool(built.patience()) == waits
