"""PyTorch's real store, in each way that it is started, under `epd run`."""

import json
import sys

import psutil
import pytest

from rig import requirements
from rig.deployments import container, deployment
from rig.namespace import private_network
from rig.run import Run
from rig.sockets import listening

MAIN = "import json, sys; from epd_operator.local import run; sys.exit(run([json.loads(sys.argv[1])], 8000))"
STORES = """
import os, signal
from torch.distributed import DistNetworkError, TCPStore, rendezvous

host = os.environ["VLLM_HOST_IP"]
first, second = (next(rendezvous(f"tcp://{host}:29501", 0, 1))[0] for _ in range(2))
first.set("shared", "one server")
assert second.get("shared") == b"one server"
anywhere = TCPStore(host, 0, -1, True, wait_for_workers=False)
anywhere.set("key", "value")
assert TCPStore(host, anywhere.port).get("key") == b"value"
try:
    TCPStore(host_name=host, port=anywhere.port, is_master=True)
except DistNetworkError as error:
    assert "EADDRINUSE" in str(error)  # vLLM then tries another port
    print("port", anywhere.port)
    signal.pause()
"""


def test_a_store_listens_only_on_its_host_and_works_as_before():
    if missing := requirements.missing_for_private_network():
        (pytest.fail if requirements.in_ci() else pytest.skip)(f"this needs {missing}")
    env = [{"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    workload = deployment(container(env=env) | {"command": ["python3", "-c", STORES]})
    with private_network() as network, Run(network.inside([sys.executable, "-c", MAIN, json.dumps(workload)])) as run:
        run.until(lambda: "| port " in run.output or "restarting" in run.output, "the stores", 180)
        ((host, pid),) = run.starts()
        assert "restarting" not in run.output, run.output
        found = {(str(address), port) for address, port in listening(psutil.Process(pid))}
        assert found == {(host, 29501), (host, int(run.output.partition("| port ")[2].split()[0]))}
