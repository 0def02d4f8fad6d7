import os

import pytest

from rig.engine import ENGINE_VARIABLES

os.environ.update(ENGINE_VARIABLES)  # before vLLM is imported


@pytest.fixture(autouse=True)
def engine_variables(monkeypatch):
    pid = os.getpid()  # so that two runs on one machine do not meet
    monkeypatch.setenv("VLLM_HOST_IP", f"127.1.{pid >> 8 & 255}.{pid & 255}")
    monkeypatch.setenv("EPD_CACHE_KEY", "the key of the cluster under test")


@pytest.fixture(params=[False, True], ids=["Scheduler", "AsyncScheduler"])
def cluster(request):
    yield from _cluster(asynchronous=request.param)


@pytest.fixture
def synchronous_cluster():
    yield from _cluster(asynchronous=False)


def _cluster(asynchronous):
    """Every test that uses it ends by checking that no request, block, encoder entry, pin or lease is left."""
    from rig.scripted_cluster import ScriptedCluster

    cluster = ScriptedCluster(asynchronous=asynchronous)
    try:
        yield cluster
        cluster.assert_nothing_held()
    finally:
        cluster.close()
