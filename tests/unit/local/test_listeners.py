"""What `epd run` does about listeners that cannot be told an address. tests/engines lists those of real engines."""

import json
import shutil
import subprocess
import sys

import pytest

from rig import requirements
from rig.deployments import container, deployment
from rig.namespace import private_network
from rig.run import Run

MAIN = "import json, sys; from epd_operator.local import run; sys.exit(run([json.loads(sys.argv[1])], 8000))"


def engine(code, **values):
    env = [{"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    env += [{"name": name, "value": value} for name, value in values.items()]
    program = f"{code}\nimport signal; print('started'); signal.pause()"
    return deployment(container(env=env) | {"command": ["python3", "-c", program]})


@pytest.fixture
def network():
    if missing := requirements.missing_for_private_network() or (not shutil.which("ip") and "ip, from iproute2"):
        (pytest.fail if requirements.in_ci() else pytest.skip)(f"this needs {missing}")
    with private_network() as network:
        yield network


def run_in(network, workload):
    return Run(network.inside([sys.executable, "-c", MAIN, json.dumps(workload)]))


def test_mooncake_runs_only_where_no_other_machine_could_reach_it(network):
    subprocess.run(network.inside(["ip", "link", "add", "outer", "type", "veth", "peer", "name", "far"]), check=True)
    with run_in(network, engine("", MC_FORCE_TCP="1")) as run:
        run.until_serving()

    subprocess.run(network.inside(["ip", "link", "set", "outer", "up"]), check=True)
    with run_in(network, engine("", MC_FORCE_TCP="1")) as run:
        assert (run.wait(), run.starts()) == (1, [])
    assert "Mooncake listens on every address" in run.errors and "(outer)" in run.errors


def test_a_publisher_of_events_listens_on_its_pod_and_so_does_nixl(network):
    code = "import os, zmq; s = zmq.Context().socket(zmq.PUB); s.bind('tcp://*:5557')"
    with run_in(network, engine(f"{code}; print(s.last_endpoint.decode(), os.environ['UCX_NET_DEVICES'])")) as run:
        run.until(lambda: "started" in run.log("decode-0"), "the pod's socket")
        assert run.log("decode-0").split()[:2] == [f"tcp://{run.starts()[0][0]}:5557", "lo"]


def test_the_users_own_sitecustomize_still_runs(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = 'yes'")
    run = start(engine("import os; print(os.environ.get('CUSTOMIZED'))", PYTHONPATH=str(tmp_path)))
    run.until(lambda: "started" in run.log("decode-0"), "the pod to speak")
    assert run.log("decode-0").split()[0] == "yes"
