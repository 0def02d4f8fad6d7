"""The rules about autoscaling, sleeping and profiling, and what those fields render."""

import json

import pytest

from epd_operator.plan.pod_layout import TRACES_FOLDER
from epd_operator.validation.validate import validate

SLEEP, DEEP_SLEEP = {"sleep": {"enabled": True}}, {"sleep": {"enabled": True, "level": 2}}
PROFILER = {"profiler": {"enabled": True}}
ASCEND = {"accelerator": "ascend", "image": "registry.example/vllm-ascend:1"}
NZ_OFF = '--additional-config={"weight_nz_mode":0}'
DRAFTER = '--speculative-config={"model":"org/draft","num_speculative_tokens":2}'


@pytest.fixture
def warnings(resource):
    return lambda **spec: {risk.path: risk.message for risk in validate(resource(**spec)).warnings}


def variable(name, value):
    return {"env": [{"name": name, "value": value}]}


def pod_of(children, role):
    return children[f"Deployment/qwen-{role}"]["spec"]["template"]["spec"]


def test_a_pool_has_replicas_or_autoscaling_with_ordered_bounds(errors):
    assert not errors(decode={"autoscaling": {"minReplicas": 2, "maxReplicas": 2}})
    assert list(errors(decode={"replicas": 1, "autoscaling": {"maxReplicas": 2}})) == ["spec.decode.replicas"]
    found = errors(decode={"autoscaling": {"minReplicas": 3, "maxReplicas": 2}})
    assert found == {"spec.decode.autoscaling.minReplicas": "is above maxReplicas, 2"}


@pytest.mark.parametrize(("routers", "is_warned"), [(1, True), (2, False)])
def test_a_target_that_the_routers_never_let_through_is_warned_of(warnings, routers, is_warned):
    router = {"replicas": routers, "limits": {"maxInFlight": 8}}
    found = warnings(decode={"autoscaling": {"maxReplicas": 2, "targetInFlight": 8}}, router=router)
    assert ("spec.decode.autoscaling.targetInFlight" in found) is is_warned


def test_sleeping_needs_sleep_which_owns_the_development_mode(errors):
    assert list(errors(state="Sleeping")) == ["spec.state"]
    assert not errors(state="Sleeping", engine=SLEEP)
    assert list(errors(engine=SLEEP, decode=variable("VLLM_SERVER_DEV_MODE", "0"))) == ["spec.decode.env[0].value"]


def test_level_two_is_refused_with_weights_that_cannot_be_loaded_again(errors):
    sharded = {"args": ["--load-format=sharded_state"]}
    assert "cannot reload sharded_state" in errors(engine=DEEP_SLEEP | sharded)["spec.engine.args[0]"]
    assert not errors(engine=SLEEP | sharded)
    assert not errors(engine=DEEP_SLEEP | {"args": ["--load-format=runai_streamer"]})


def test_level_two_must_keep_a_draft_model(errors):
    assert "draft.*" in errors(engine=DEEP_SLEEP, decode={"args": [DRAFTER]})["spec.engine.sleep.level"]
    assert not errors(engine=DEEP_SLEEP, decode={"args": [DRAFTER, "--sleep-preserve-parameter-names=draft.*"]})
    assert not errors(engine=SLEEP, decode={"args": [DRAFTER]})


def test_ascend_sleeps_only_with_the_nz_format_turned_off(errors, warnings):
    engine, path = ASCEND | SLEEP, "spec.engine.env[0].value"
    for args in [], ["--additional-config.weight_nz_mode=2"]:
        assert "weight_nz_mode" in errors(engine=engine | {"args": args})["spec.engine.sleep.enabled"]
    for args in [NZ_OFF], ["--additional-config.weight_nz_mode=0"]:
        assert not errors(engine=engine | {"args": args})
    assert list(errors(engine=engine | {"args": [NZ_OFF]} | variable("VLLM_ASCEND_ENABLE_NZ", "1"))) == [path]
    assert not errors(engine=engine | variable("VLLM_ASCEND_ENABLE_NZ", "0"))
    assert "weight_nz_mode" in warnings(engine=engine | variable("VLLM_ASCEND_ENABLE_NZ", "0"))[path]
    assert not errors(engine=ASCEND | variable("VLLM_ASCEND_ENABLE_NZ", "1"))


@pytest.mark.parametrize(
    ("monitor", "path"),
    [
        (variable("MSMONITOR_USE_DAEMON", "1"), "spec.decode.env[0].value"),
        ({"args": ['--additional-config={"msmonitor_use_daemon":true}']}, "spec.decode.args[0]"),
    ],
)
def test_ascend_has_the_profiler_or_its_monitor(errors, monitor, path):
    assert list(errors(engine=ASCEND | PROFILER, decode=monitor)) == [path]
    assert not errors(engine=ASCEND, decode=monitor)
    assert not errors(engine=ASCEND | PROFILER, decode=variable("MSMONITOR_USE_DAEMON", "0"))


@pytest.mark.parametrize(
    ("engine", "has_flag", "has_routes"),
    [({}, False, False), (SLEEP, True, True), (SLEEP | {"accelerator": "cpu"}, False, True)],
)
def test_sleep_opens_the_routes_and_on_an_accelerator_sets_the_flag(children, engine, has_flag, has_routes):
    rendered = children(engine=engine, encoder={}, prefill={})
    for role in "encoder", "prefill", "decode":
        [vllm] = pod_of(rendered, role)["containers"]
        assert ("--enable-sleep-mode" in vllm["args"]) is has_flag
        assert ({"name": "VLLM_SERVER_DEV_MODE", "value": "1"} in vllm["env"]) is has_routes


def test_the_state_and_the_level_restart_no_engine(children):
    running = pod_of(children(engine=SLEEP), "decode")
    for state in "Sleeping", "Suspended":
        assert pod_of(children(engine=DEEP_SLEEP, state=state), "decode") == running


def test_the_profiler_writes_to_a_volume_and_opens_no_development_route(children):
    [plain], [vllm] = (pod_of(children(engine=engine), "decode")["containers"] for engine in ({}, PROFILER))
    [(flag, _, value)] = (arg.partition("=") for arg in set(vllm["args"]) - set(plain["args"]))
    assert (flag, json.loads(value)) == (
        "--profiler-config",
        {"profiler": "torch", "torch_profiler_dir": TRACES_FOLDER},
    )
    assert any(TRACES_FOLDER.startswith(f"{each['mountPath']}/") for each in vllm["volumeMounts"])
    assert vllm["env"] == plain["env"]


def test_suspending_scales_every_pool_and_the_router_to_zero_and_removes_nothing(children):
    pools = {"encoder": {"replicas": 2}, "prefill": {}, "decode": {"autoscaling": {"maxReplicas": 4}}}
    suspended = children(state="Suspended", **pools)
    assert [child["spec"]["replicas"] for child in suspended.values() if child["kind"] == "Deployment"] == [0] * 4
    assert suspended.keys() == children(**pools).keys()
