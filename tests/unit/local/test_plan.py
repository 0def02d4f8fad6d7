"""What a container's process is given: its command, variables, folders and devices."""

import json
import socket
import sys
from pathlib import Path

import pytest

from epd_operator.local.objects import CannotRun, Objects
from epd_operator.local.plan import Planner
from epd_operator.local.variables import expand
from rig.deployments import POD_IP, container, deployment
from rig.run import free_port

SECRET = {"kind": "Secret", "metadata": {"name": "s"}, "data": {"key": "L2RhdGEvJChBKQ=="}, "stringData": {"b": "2"}}
CONFIG = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"path": "/data/x"}}
SCRATCH = [{"name": "data", "emptyDir": {}}]
AT_DATA = [{"name": "data", "mountPath": "/data"}]


@pytest.fixture
def plan(tmp_path):
    return lambda *objects: Planner(Objects(objects), tmp_path / "run", free_port()).pods()


@pytest.fixture
def planned(plan):
    """The one container of a one-pod Deployment."""
    return lambda main, **pod: plan(deployment(main, **pod), SECRET, CONFIG)[0].containers[0]


def variables(**values):
    return [
        {"name": name, "valueFrom" if isinstance(value, dict) else "value": value} for name, value in values.items()
    ]


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("x$(A)y$(A)", "x1y1"),
        ("$$(A)", "$(A)"),
        ("$$$(A)", "$1"),
        ("$$$$(A)", "$$(A)"),
        ("a$$b", "a$b"),
        ("$(MISSING)", "$(MISSING)"),
        ("$(NESTED)", "$(A)"),
        ("$(A$(A))", "$(A$(A))"),
        ("$(EMPTY)", ""),
        ("$A ${A} $() $", "$A ${A} $() $"),
        ("$(A $$", "$(A $"),
    ],
)
def test_references_expand_as_in_the_kubelet(text, expanded):
    assert expand(text, {"A": "1", "NESTED": "$(A)", "EMPTY": ""}) == expanded


def test_a_variable_sees_only_those_before_it_and_never_the_callers(planned, monkeypatch):
    monkeypatch.setenv("CALLER", "mine")
    main = planned(container("", "$(B) $(CALLER)", env=variables(A="$(B)", B="2", C="$(B)")))
    assert [main.environment[name] for name in ("A", "C", "CALLER")] == ["$(B)", "2", "mine"]
    assert (main.argv[0], main.argv[-1]) == (sys.executable, "2 $(CALLER)")


def test_variables_come_from_secrets_config_maps_and_the_pod(planned):
    env = variables(
        A="1",
        KEY={"secretKeyRef": {"name": "s", "key": "key"}},
        FILE={"configMapKeyRef": {"name": "c", "key": "path"}},
        ABSENT={"secretKeyRef": {"name": "other", "key": "key", "optional": True}},
        ROLE={"fieldRef": {"fieldPath": "metadata.labels['epd.dev/role']"}},
        SPACE={"fieldRef": {"fieldPath": "metadata.namespace"}},
    )
    every_key = [{"secretRef": {"name": "s"}, "prefix": "S_"}]
    found = planned(container(env=env, envFrom=every_key, volumeMounts=AT_DATA), volumes=SCRATCH).environment
    assert found["KEY"] == "/data/$(A)", "a secret is neither expanded nor taken for a path"
    assert found["FILE"].endswith("/volumes/data/x")
    assert (found["ROLE"], found["SPACE"], found["S_b"]) == ("decode", "default", "2")
    assert "ABSENT" not in found


def test_mount_paths_are_rewritten_wherever_they_are_paths(planned, tmp_path):
    host = tmp_path / 'my "models"'
    volumes = [{"name": "data", "hostPath": {"path": str(host)}}, {"name": "inner", "emptyDir": {}}]
    mounts = [*AT_DATA, {"name": "inner", "mountPath": "/data/inner"}]
    untouched = ["/database", "org/data", "http://data/x", "/srv/data"]
    words = ["--dir=/data/a", "/data:/data/b", '--config={"path":"/data/c"}', "/data/inner/d", *untouched]
    flag, listed, config, inner, *rest = planned(container("", *words, volumeMounts=mounts), volumes=volumes).argv[4:]
    assert (flag, listed) == (f"--dir={host}/a", f"{host}:{host}/b")
    assert json.loads(config.removeprefix("--config=")) == {"path": f"{host}/c"}
    assert inner.endswith("/volumes/inner/d")
    assert rest == untouched


def test_a_model_under_the_machines_tmp_is_still_found(planned):
    mounts = [{"name": "data", "mountPath": "/tmp"}]
    assert planned(container("", "/tmp/model", volumeMounts=mounts), volumes=SCRATCH).argv[-1] == "/tmp/model"


def test_a_secret_volume_holds_its_keys_as_files(planned):
    volumes = [{"name": "data", "secret": {"secretName": "s", "items": [{"key": "b", "path": "in/b.txt"}]}}]
    folder = Path(planned(container("", "/data", volumeMounts=AT_DATA), volumes=volumes).argv[-1])
    assert {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.*")} == {"in/b.txt": "2"}


@pytest.mark.parametrize(
    ("source", "folders"), [({"emptyDir": {}}, 2), ({"persistentVolumeClaim": {"claimName": "c"}}, 1)]
)
def test_replicas_share_a_claim_but_no_empty_dir_or_address(plan, source, folders):
    main = container("", "/data", env=[POD_IP], volumeMounts=AT_DATA)
    pods = plan(deployment(main, replicas=2, volumes=[{"name": "data", **source}]))
    assert len({pod.containers[0].argv[-1] for pod in pods}) == folders
    assert len({pod.containers[0].environment["POD_IP"] for pod in pods}) == 2


@pytest.mark.parametrize("env", [variables(HOME="/data"), variables(HOME="/data", HF_HOME="/data/hub")])
def test_the_callers_downloads_and_token_outlast_a_pods_own_home(planned, monkeypatch, env):
    monkeypatch.setenv("HOME", "/home/caller")
    for name in "HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    found = planned(container(env=env, volumeMounts=AT_DATA), volumes=SCRATCH).environment
    assert found["HOME"].endswith("/volumes/data")
    assert found["XDG_CACHE_HOME"] == "/home/caller/.cache"
    assert found["HF_HOME"] == "/home/caller/.cache/huggingface"
    assert found["HF_TOKEN_PATH"] == "/home/caller/.cache/huggingface/token"


def test_a_hub_cache_on_a_host_path_is_used(planned, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", "/home/caller/hub")
    main = container(env=variables(HF_HOME="/data/hub"), volumeMounts=AT_DATA)
    found = planned(main, volumes=[{"name": "data", "hostPath": {"path": str(tmp_path)}}]).environment
    assert (found["HF_HOME"], found.get("HF_HUB_CACHE")) == (f"{tmp_path}/hub", None)


def gpus(count, resource="nvidia.com/gpu", **fields):
    return container(resources={"limits": {resource: str(count), "memory": "1Gi"}}, **fields)


def devices(pods, variable="CUDA_VISIBLE_DEVICES"):
    return [pod.containers[0].environment[variable] for pod in pods]


def test_each_pod_gets_its_own_of_the_callers_devices(plan, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,6,7,8")
    assert devices(plan(deployment(gpus(1), "encoder"), deployment(gpus(2), replicas=2))) == ["3", "4,6", "7,8"]


def test_devices_that_cannot_be_counted_are_numbered_from_zero(plan, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    assert devices(plan(deployment(gpus(1, "amd.com/gpu"), replicas=2)), "HIP_VISIBLE_DEVICES") == ["0", "1"]


def test_too_few_devices_are_refused(plan, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(CannotRun, match="at least 2 accelerators and 1 can be used"):
        plan(deployment(gpus(1), replicas=2))


def test_a_machine_without_gpus_is_refused(plan, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CannotRun, match="nvidia-smi finds no GPU"):
        plan(deployment(gpus(1)))


def test_pools_that_name_a_device_share_it(plan, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert devices(plan(deployment(gpus(1, env=variables(CUDA_VISIBLE_DEVICES="0")), replicas=2))) == ["0", "0"]


@pytest.mark.parametrize(
    ("main", "volume", "message"),
    [
        (container(command=["no-such-vllm"]), {}, "no `no-such-vllm` on PATH"),
        (container(command=[]), {}, "has no command"),
        (
            container(env=variables(A={"secretKeyRef": {"name": "hf", "key": "k"}})),
            {},
            "Secret 'hf' is not in the file",
        ),
        (container(env=variables(A={"secretKeyRef": {"name": "s", "key": "k"}})), {}, "Secret 's' has no key 'k'"),
        (container(env=variables(A={"resourceFieldRef": {}})), {}, "A comes from a resourceFieldRef"),
        (container(readinessProbe={"exec": {}}), {}, "must be an httpGet"),
        (container(), {"nfs": {}}, "of the kind nfs"),
        (container(), {"hostPath": {"path": "/no/such", "type": "Directory"}}, "/no/such does not exist"),
        (container(), {"configMap": {"name": "c", "items": [{"key": "path", "path": "../x"}]}}, "inside its volume"),
    ],
)
def test_what_cannot_run_here_is_refused_with_the_pod_and_the_cause(planned, main, volume, message):
    with pytest.raises(CannotRun, match=f"decode-0: .*{message}"):
        planned(main, volumes=[{"name": "data", **volume}])


@pytest.mark.parametrize(("data", "message"), [({"key": "plain text!"}, "is not base64"), ({"key": 1}, "to strings")])
def test_a_malformed_secret_is_named(plan, data, message):
    with pytest.raises(CannotRun, match=f"Secret 's'.*{message}"):
        plan(deployment(container(envFrom=[{"secretRef": {"name": "s"}}])), SECRET | {"data": data})


def test_a_port_that_a_pod_needs_is_checked_before_it_starts(tmp_path):
    def pods(folder, ports):
        return Planner(Objects([deployment(container(ports=ports))]), tmp_path / folder, service_port).pods()

    service_port = free_port()
    with socket.create_server((pods("first", [])[0].address, 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(CannotRun, match=f"port {port} of .* is in use"):
            pods("second", [{"containerPort": port}])


def test_a_sidecar_runs_beside_the_containers_and_is_not_waited_for(plan):
    first, sidecar = container("") | {"name": "first"}, container("") | {"name": "logs", "restartPolicy": "Always"}
    (pod,) = plan(deployment(container(""), initContainers=[first, sidecar]))
    assert ([each.name for each in pod.init_containers], pod.containers[-1].name) == (["first"], "logs")


def test_a_makers_network_card_takes_no_accelerator(planned, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    main = planned(container("", resources={"limits": {"nvidia.com/hostdev": 8, "nvidia.com/gpu": "1"}}))
    assert main.environment["CUDA_VISIBLE_DEVICES"] == "4"
