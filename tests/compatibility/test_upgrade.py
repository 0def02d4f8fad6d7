"""These tests run this operator's decisions on what the first release left in a cluster."""

import copy
from datetime import UTC, datetime, timedelta

import aiohttp
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from compatibility.pins import KEY
from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.labels import PROTOCOL
from epd_connector.contracts.router_config import Config
from epd_operator.controller.observe.revision import with_revision
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.desired_state import DesiredState
from epd_operator.controller.rollout.pacing import halved
from epd_operator.controller.rollout.replicas import resumed
from epd_operator.controller.rollout.upgrade import UpgradeStep, plan_upgrade
from epd_operator.controller.sleep.executor import wake
from epd_operator.render import Names
from epd_operator.render.key import keyring_secret
from epd_operator.render.workload_kinds import pace_of
from epd_operator.validation.validate import validate_stored

KEY_ID = ClusterKey(KEY).id()
POOLS = ("encoder", "prefill", "decode")


@pytest.fixture
def workloads(left_behind):
    return {role: Workload(left_behind[f"Deployment/qwen-{role}"]) for role in (*POOLS, "router")}


@pytest.fixture
def desired(left_behind):
    def with_edits(**spec):
        live = copy.deepcopy(left_behind["EPDCluster/qwen"])
        live["spec"] |= spec
        checked = validate_stored(live)
        assert not checked.errors
        return DesiredState(live, checked.cluster, KEY_ID, "registry.example/epd:later", "epd-system")

    return with_edits


def running(workload, replicas):
    status = {"observedGeneration": 9, **dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), replicas)}
    return Workload(workload.live | {"spec": workload.live["spec"] | {"replicas": replicas}, "status": status})


def first_step(desired, workloads, sizes):
    sizes = dict(zip(POOLS, sizes, strict=True)) | {"router": 1}
    return plan_upgrade(desired, {role: running(workloads[role], size) for role, size in sizes.items()}, sizes)


def test_a_suspended_cluster_moves_at_once(desired, workloads):
    assert plan_upgrade(desired(), workloads, dict.fromkeys(workloads, 0)) == UpgradeStep({*POOLS, "router"})


@pytest.mark.parametrize(
    ("sizes", "spec", "step"),
    [
        ((1, 1, 3), {}, UpgradeStep({"decode"}, {"decode"})),
        ((2, 2, 2), {}, UpgradeStep({"encoder"}, {"encoder"})),
        ((1, 1, 1), {}, UpgradeStep({"prefill"})),
        ((1, 0, 1), {"decode": {"rollout": {"maxSurge": 1}}}, UpgradeStep({"decode"}, {"decode"})),
        ((1, 0, 0), {}, UpgradeStep({"router"})),
    ],
    ids=["a pool is split", "the encoders go first", "a lone pod goes over", "surge is room", "nothing serves"],
)
def test_the_first_step_leaves_the_old_routers_their_engines(desired, workloads, sizes, spec, step):
    assert first_step(desired(state="Running", **spec), workloads, sizes) == step


@pytest.mark.parametrize(
    ("sizes", "fallback", "named"),
    [((2, 0, 1), {}, "decode"), ((1, 1, 0), {}, "prefill"), ((1, 2, 2), {"encode": False}, "encoder")],
)
def test_a_lone_pod_that_clients_depend_on_waits_for_the_user(desired, workloads, sizes, fallback, named):
    router = workloads["router"]
    revision = replace(router.revision, spec=router.revision.spec | {"router": {"fallback": fallback}})
    workloads["router"] = Workload(with_revision(router.live, revision))
    step = first_step(desired(state="Running", router={"fallback": fallback}), workloads, sizes)
    assert (step.roles, step.blocker.reason) == (set(), "UpgradeNeedsRoom")
    assert f"Give spec.{named} a second replica" in step.blocker.message


def test_the_last_old_engines_stay_until_the_old_routers_have_drained(desired, workloads):
    def step(grace_ends):
        metadata = workloads["router"].revision.template["metadata"] | {"deletionTimestamp": grace_ends.isoformat()}
        router = Workload(now["router"].live, [{"kind": "Pod", "metadata": metadata}], now=start)
        return plan_upgrade(wanted, now | {"router": router}, sizes)

    wanted, start = desired(state="Running"), datetime.now(UTC)
    sizes = {"encoder": 1, "prefill": 1, "decode": 3, "router": 1}
    now = {role: running(workloads[role], size) for role, size in sizes.items()}
    for role in "decode", "router":
        now[role] = Workload(with_revision(now[role].live, wanted.revision(role, 2, start)))
    assert step(start + timedelta(minutes=10)) == UpgradeStep(set(), {"decode"})
    assert step(start) == UpgradeStep({"encoder", "prefill"})


def test_an_upgrade_downloads_only_a_model_that_has_changed(desired, workloads):
    model = {"name": "org/m", "volume": {"claimName": "weights"}}
    old = replace(workloads["decode"].revision, spec=workloads["decode"].revision.spec | {"model": model})
    assert desired(model=model).has_weights_of(old)
    assert not desired(model=model | {"revision": "v2"}).has_weights_of(old)


def test_a_router_refuses_the_settings_of_another_protocol():
    with pytest.raises(msgspec.ValidationError, match=r"spec\.runtimeImage must be of the operator's release"):
        msgspec.convert({"cluster": "qwen", "roles": ["decode"], "protocol": PROTOCOL + 1}, Config)


@pytest.mark.parametrize(("replicas", "partition"), [(2, 1), (3, 2), (8, 4)])
def test_groups_keep_their_older_half_through_a_partition(desired, workloads, replicas, partition):
    wanted = desired(state="Running", decode={"replicas": replicas, "parallelism": {"tensor": 2, "nodes": 2}})
    limited = halved(wanted.workloads["decode"], workloads["decode"], is_its_turn=True)
    assert pace_of(limited)["partition"] == partition


def test_a_suspended_pool_comes_back_with_the_pods_that_it_had(desired, workloads):
    wanted = desired(state="Running").workloads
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
