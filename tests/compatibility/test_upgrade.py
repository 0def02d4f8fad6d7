"""This operator, on what the first release left in a cluster and in its pods."""

import copy
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from compatibility.pins import KEY
from epd_connector.contracts.keys import ClusterKey
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.desired_state import DesiredState
from epd_operator.controller.rollout.suspension import resumed
from epd_operator.controller.sleep.executor import wake
from epd_operator.render import Names
from epd_operator.render.key import keyring_secret
from epd_operator.validation.validate import validate_stored

KEY_ID = ClusterKey(KEY).id()
POOLS = ("encoder", "prefill", "decode")


@pytest.fixture
def workloads(left_behind):
    return {role: Workload(left_behind[f"Deployment/qwen-{role}"]) for role in (*POOLS, "router")}


@pytest.fixture
def target(left_behind):
    def with_edits(**spec):
        live = copy.deepcopy(left_behind["EPDCluster/qwen"])
        live["spec"] |= spec
        checked = validate_stored(live)
        assert not checked.errors
        return DesiredState(live, checked.cluster, KEY_ID, "registry.example/epd:later", "epd-system")

    return with_edits


@pytest.mark.parametrize("state", ["Suspended", "Running"])
def test_an_upgrade_restarts_no_pool(target, workloads, state):
    assert target(state=state).changes(workloads) == {"router": "update"}


def test_an_edit_after_an_upgrade_restarts_only_its_own_pool(target, workloads):
    edited = target(decode={"args": ["--max-num-seqs=8"]})
    assert edited.changes(workloads) == {"router": "update", "decode": "update"}


def test_a_suspended_pool_comes_back_with_the_pods_that_it_had(target, workloads):
    wanted = target(state="Running").workloads
    assert [resumed(wanted[role], workloads[role])["spec"]["replicas"] for role in POOLS] == [1, 1, 3]


def test_old_pods_find_their_key_in_the_keyring(left_behind):
    keyring, old = keyring_secret(Names("qwen", None), {KEY_ID: KEY}), left_behind["Secret/qwen-keyring"]
    assert (keyring["metadata"]["name"], keyring["data"]) == (old["metadata"]["name"], old["data"])


@pytest.mark.parametrize("note", ["epd-falling-asleep-2", "epd-asleep-2", "epd-waking-2"])
async def test_an_engine_that_an_old_operator_put_to_sleep_gets_its_weights_back(note):
    async def engine(request):
        calls.append(request.path)
        status = "sleeping" if request.query.get("tags") == "weights" else "awake"
        return web.json_response({"weight_version": note, "is_sleeping": True, "status": status})

    calls, app = [], web.Application()
    app.router.add_route("*", "/{path}", engine)
    async with TestServer(app, host="127.0.0.1") as server, aiohttp.ClientSession() as session:
        await wake(session, f"http://127.0.0.1:{server.port}", "token", 1, patience=10)
    assert "/collective_rpc" in calls


def test_traces_leave_a_pod_as_every_epd_command_expects(tmp_path):
    (tmp_path / "epd-1.json").write_text("trace")
    sent = subprocess.run([sys.executable, "-m", "epd_connector.pod.profiler", tmp_path, "epd-1"], capture_output=True)
    assert sent.stdout == b'{"type":"File","path":"epd-1.json","size":5}\ntrace{"type":"Done"}\n'
