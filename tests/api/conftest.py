"""One control plane for the suite, with the chart installed and its controller running as a process.

There is no kubelet, so pods stay Pending until a test reports them ready, as a kubelet would.
"""

import contextlib
import itertools
import json
import subprocess
import sys

import pytest

from rig.kube import Cluster
from rig.paths import CHECKOUT
from rig.wait import until

CHART = CHECKOUT / "charts/epd-operator"
SYSTEM = "epd-system"
CHILD_KINDS = "deployments,services,secrets,serviceaccounts,roles,rolebindings"
_numbers = itertools.count()


class Controller:
    """Runs the command of the chart's pod, with a token of the chart's ServiceAccount and no other right."""

    def __init__(self, plane, folder):
        self._plane, self._kubeconfig, self.log = plane, folder / "kubeconfig", folder / "controller.log"
        config = json.loads(plane.kubectl("config", "view", "--raw", "--flatten", "-o", "json").stdout)
        token = plane.kubectl("-n", SYSTEM, "create", "token", "epd-operator").stdout.strip()
        for user in config["users"]:
            user["user"] = {"token": token}
        self._kubeconfig.write_text(json.dumps(config))

    def start(self):
        deployment = json.loads(self._plane.kubectl("-n", SYSTEM, "get", "deploy/epd-operator", "-o", "json").stdout)
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        args = [arg.replace("$(POD_IP)", "127.0.0.1") for arg in container["args"]]
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._plane.command([sys.executable, *container["command"][1:], *args]),
                env=self._plane.environment | {"KUBECONFIG": str(self._kubeconfig)},
                stdout=log,
                stderr=log,
            )

    def stop(self):
        self._process.terminate()
        try:
            assert self._process.wait(timeout=30) == 0, self.log.read_text()
        finally:
            self._process.kill()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class Namespace:
    """A test's own namespace, which enforces the restricted Pod Security Standard."""

    def __init__(self, plane):
        self._plane, self.name = plane, f"test-{next(_numbers)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})

    def kubectl(self, *args, **options):
        return self._plane.kubectl("-n", self.name, *args, **options)

    def create(self, body):
        self.kubectl("create", "-f", "-", stdin=json.dumps(body))

    def apply(self, name="qwen", *options, check=True, **spec):
        spec = {"model": {"name": "/models/qwen"}, "decode": {}, **spec}
        body = {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": name}, "spec": spec}
        return self.kubectl("apply", *options, "-f", "-", stdin=json.dumps(body), check=check)

    def patch(self, target, patch, *options):
        self.kubectl("patch", target, "--type=merge", "-p", json.dumps(patch), *options)

    def get(self, target):
        return json.loads(self.kubectl("get", target, "--ignore-not-found", "-o", "json").stdout or "null")

    def list(self, kinds, selector="epd.dev/cluster"):
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-o", "json").stdout)["items"]

    def children(self):
        return {f"{child['kind']}/{child['metadata']['name']}": child for child in self.list(CHILD_KINDS)}

    def condition(self, kind, name="qwen", **expected):
        """Waits until the condition describes the latest spec, and has the expected fields."""

        def current():
            cluster = self.get(f"epd/{name}")
            wanted = {"type": kind, "observedGeneration": cluster["metadata"]["generation"], **expected}
            conditions = cluster.get("status", {}).get("conditions", [])
            return next((found for found in conditions if wanted.items() <= found.items()), None)

        return until(current, f"{name} to have {kind} {expected}")

    def applied(self, name="qwen", **spec):
        self.apply(name, **spec)
        self.condition("Valid", name, status="True")

    def report_pods(self, role, *, ready=True, count=1):
        def pods():
            found = self.list("pods", f"epd.dev/role={role}")
            return found if len(found) == count else None

        for pod in until(pods, f"{count} {role} pods"):
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
            self.patch(f"pod/{pod['metadata']['name']}", {"status": status}, "--subresource=status")


@pytest.fixture(scope="session")
def plane():
    with Cluster(nodes=0, crds=CHECKOUT / "crds") as cluster:
        image = ["--set", "image.repository=registry.example/epd", "--set", "image.tag=7"]
        # The CRD is there already, so that the garbage collector knows the kind from its start.
        cluster.helm("install", "epd-operator", CHART, "-n", SYSTEM, "--create-namespace", "--take-ownership", *image)
        yield cluster


@pytest.fixture(scope="session")
def controller(plane, tmp_path_factory):
    running = Controller(plane, tmp_path_factory.mktemp("controller"))
    running.start()
    yield running
    running.stop()


@pytest.fixture
def namespace(plane, controller):
    start = controller.log.stat().st_size
    yield Namespace(plane)
    log = controller.log.read_bytes()[start:].decode()
    print(log)
    assert "Traceback" not in log
