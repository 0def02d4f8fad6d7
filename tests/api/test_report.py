"""`epd report` on a cluster that has secrets and prompts planted wherever they can stand.

The API server fetches logs from a stand-in for the kubelet, in the control plane's own network.
"""

import json
import stat
import subprocess
import sys
import tarfile
from base64 import b64decode

import pytest
import yaml

from rig.controller import IMAGE, SYSTEM, epd, kubeconfig_of
from rig.kube_state import CONTROL_PLANE
from rig.paths import CHECKOUT
from rig.tenant import running
from rig.wait import until

pytestmark = pytest.mark.full

PORT = 10250
PROMPT = "what is the name of my last key"
"""Every word of it is also in the operator's own messages."""
HEAD = "(APIServer pid=1) {} 01-02 03:04:05 [{}] "
ENGINE_LOG = f"""\
{HEAD.format("INFO", "utils.py:233")}non-default args: {{'hf_token': 'PLANTED-args-line'}}
{HEAD.format("INFO", "logger.py:47")}Received request PLANTED-id: prompt: '{PROMPT}', params: SamplingParams(n=1)
{HEAD.format("INFO", "loggers.py:9")}Engine 000: Avg prompt throughput: 5.0 tokens/s, Running: 2 reqs, {PROMPT}
{HEAD.format("ERROR", "core.py:7")}  File "/usr/lib/python3/site-packages/vllm/v1/engine/core.py", line 71, in step
{HEAD.format("ERROR", "core.py:7")}ValueError: cannot parse {PROMPT}
{PROMPT}
  File "/home/PLANTED-user/work.py", line 3, in PLANTED_function
"""
CRASH_LOG = f"torch.OutOfMemoryError: CUDA out of memory while reading {PROMPT}\n"
ROUTER_LOG = [
    {"level": "info", "message": "request", "id": PROMPT, "status": 503, "seconds": 0.25, "later": PROMPT},
    {"level": "warning", "message": "Could not fetch https://user:PLANTED-url@example.com/a?sig=PLANTED-sig"},
]
POD_TEMPLATE = {
    "metadata": {"annotations": {"example.com/token": "PLANTED-annotation", "name": "PLANTED-annotation-name"}},
    "spec": {
        "containers": [
            {
                "name": "sidecar",
                "image": "registry.example/sidecar:1",
                "command": ["sh", "-c", "login PLANTED-command"],
                "env": [{"name": "TOKEN", "value": "PLANTED-sidecar"}],
                "readinessProbe": {
                    "httpGet": {"port": 81, "path": "/PLANTED-path", "httpHeaders": [{"name": "A", "value": "PLANTED"}]}
                },
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
        "volumes": [{"name": "bucket", "csi": {"driver": "s3", "volumeAttributes": {"key": "PLANTED-csi"}}}],
    },
}
ENGINE = {
    "args": ["--otlp-traces-endpoint", "http://me:PLANTED-token@collector", "--seed=7", "--chat-template", PROMPT],
    "env": [{"name": "HTTPS_PROXY", "value": "http://me:PLANTED-proxy@proxy.example"}],
}


@pytest.fixture
def node(plane, controller, tmp_path):
    """Yields a function that puts a pod on a node that serves logs."""
    (tmp_path / "vllm").write_text(ENGINE_LOG)
    (tmp_path / "vllm.previous").write_text(CRASH_LOG)
    (tmp_path / "sidecar").write_text("PLANTED-sidecar-log\n")
    (tmp_path / "router").write_text("".join(f"{json.dumps(line)}\n" for line in ROUTER_LOG))
    (tmp_path / "operator").symlink_to(controller.log)
    status = {
        "addresses": [{"type": "InternalIP", "address": CONTROL_PLANE}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
    }
    body = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "logs"}, "spec": {"unschedulable": True}}
    plane.kubectl("create", "-f", "-", stdin=json.dumps(body | {"status": status}))

    def place(pod, **states):
        name, home = pod["metadata"]["name"], pod["metadata"]["namespace"]
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": "logs"}}
        plane.kubectl("-n", home, "create", "-f", "-", stdin=json.dumps(binding))
        common = {"imageID": "", "ready": True, "restartCount": 0, "state": {"running": {}}}
        statuses = [
            {"name": each["name"], "image": each["image"], **common, **states} for each in pod["spec"]["containers"]
        ]
        patch = json.dumps({"status": running() | {"containerStatuses": statuses}})
        plane.kubectl("-n", home, "patch", "pod", name, "--subresource=status", "--type=merge", "-p", patch)

    command = plane.command(
        [sys.executable, "-m", "rig.log_server", plane.state / "pki", CONTROL_PLANE, str(PORT), tmp_path]
    )
    with subprocess.Popen(command, cwd=CHECKOUT / "tests", stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield place
        finally:
            server.kill()
            plane.kubectl("delete", "node/logs")
            plane.kubectl("delete", "pods", "-A", "--field-selector=spec.nodeName=logs", "--force")


def unpacked(path):
    with tarfile.open(path) as archive:
        return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}


def event(pod, reason, message):
    about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
    body = {"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "event"}, "involvedObject": about}
    return body | {"reason": reason, "message": message}


def test_a_bundle_has_what_explains_a_fault_and_no_secret_prompt_or_other_cluster(namespace, plane, node, tmp_path):
    namespace.apply("neighbour", decode={"args": ["--port=1"]})
    spec = {"engine": ENGINE, "router": {"replicas": 1}}
    namespace.applied(**spec, decode={"podTemplate": POD_TEMPLATE})
    until(lambda: len(namespace.list("pods")) == 2, "the pods")
    decode, router = namespace.list("pods")
    (operator,) = json.loads(plane.kubectl("-n", SYSTEM, "get", "pods", "-o", "json").stdout)["items"]
    node(decode, restartCount=1, lastState={"terminated": {"exitCode": 1, "message": CRASH_LOG}})
    node(router)
    node(operator)
    namespace.create(event(decode, "Unhealthy", f"Readiness probe failed: {PROMPT}"))
    namespace.create(event(decode, "Failed", f"Failed to pull https://cdn.example/a?sig=PLANTED-pull for {PROMPT}"))
    namespace.apply(**spec, decode={"args": ["--max-num-seqs", "PLANTED-invalid", "--hf-token=PLANTED-hub"]})
    assert "PLANTED-invalid" in namespace.condition("Valid", status="False")["message"]
    keys = [b64decode(value).decode() for secret in namespace.list("secrets") for value in secret["data"].values()]

    done = epd(plane, "report", "qwen", "-n", namespace.name, "-o", path := tmp_path / "bundle.tar.gz")
    assert (done.returncode, done.stdout) == (0, f"{path}\n"), done.stderr
    files = unpacked(path)
    print(*(f"--- {name}\n{text}" for name, text in files.items()), sep="\n")
    assert keys
    for planted in "planted", "my last key", "neighbour", *keys:
        assert [name for name, text in files.items() if planted.lower() in text.lower()] == [], planted
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    summary, resource = (yaml.safe_load(files[name]) for name in ("summary.yaml", "resource.yaml"))
    assert (summary["missing"], summary["versions"]["kubernetes"][:3]) == ([], "v1.")
    arguments = ["--otlp-traces-endpoint", "<omitted>", "--seed=7", "--chat-template", "<omitted>"]
    assert resource["spec"]["engine"]["args"] == resource["status"]["lastValid"]["spec"]["engine"]["args"] == arguments
    assert "use spec.model.tokenSecretRef" in resource["status"]["conditions"][0]["message"]
    assert "registry.example/sidecar:1" in files["deployments.yaml"]
    assert IMAGE in files["operator.yaml"]
    assert "Readiness probe failed" in files["events.yaml"]
    assert "OutOfMemoryError CUDA out of memory" in files["pods.yaml"]

    def log(pod, name):
        return files[f"logs/{pod['metadata']['name']}/{name}.log"]

    assert "CUDA out of memory" in log(decode, "vllm.previous")
    for kept in "at vllm/v1/engine/core.py:71", "ERROR [core.py:7] ValueError", "Running: 2 reqs":
        assert kept in log(decode, "vllm")
    assert '"status": 503, "seconds": 0.25' in log(router, "router")
    assert f"WARNING {namespace.name}/qwen: InvalidSpec: spec.decode.args[" in log(operator, "operator")


def test_what_a_user_may_not_read_is_noted_and_nothing_is_overwritten(namespace, plane, tmp_path):
    kubeconfig = kubeconfig_of(plane, "least", tmp_path, namespace.name)
    namespace.kubectl("create", "role", "least", "--verb=get", "--resource=epdclusters")
    namespace.kubectl("create", "rolebinding", "least", "--role=least", f"--serviceaccount={namespace.name}:least")
    namespace.applied()

    done = epd(plane, "report", "qwen", "-o", path := tmp_path / "bundle.tar.gz", kubeconfig=kubeconfig)
    assert (done.returncode, "summary.yaml" in done.stderr) == (0, True)
    files = unpacked(path)
    assert files.keys() == {"summary.yaml", "resource.yaml"}
    missing = yaml.safe_load(files["summary.yaml"])["missing"]
    assert {f"{what}: you may not read it" for what in ("pods", "deployments", "events")} < set(missing)

    again = epd(plane, "report", "qwen", "-o", path, kubeconfig=kubeconfig)
    assert (again.returncode, "File exists" in again.stderr, unpacked(path)) == (2, True, files)
    assert epd(plane, "report", "absent", "-o", tmp_path / "none", kubeconfig=kubeconfig).returncode == 1
    assert not (tmp_path / "none").exists()
