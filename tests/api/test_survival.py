"""Faults of the operator and of the API server, on a control plane that no other test needs."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import threading

import pytest

from epd_operator.controller.handlers import run_kopf
from epd_operator.kube.api import Api
from rig.controller import SYSTEM, Controller, install_chart, requests
from rig.groups import leader_worker_sets
from rig.kube import Cluster
from rig.kube_state import CONTROL_PLANE
from rig.paths import CHECKOUT
from rig.tenant import Namespace
from rig.wait import eventually, until

pytestmark = pytest.mark.full

PROXIED = f"https://{CONTROL_PLANE}:6444"


@pytest.fixture(scope="module")
def plane():
    with Cluster(nodes=0, crds=CHECKOUT / "crds") as cluster:
        install_chart(cluster)
        yield cluster


@pytest.fixture
def namespace(plane):
    plane.kubectl("-n", SYSTEM, "delete", "lease/epd-operator", "--ignore-not-found")
    return Namespace(plane)


@pytest.fixture
def proxy(plane):
    command = plane.command([sys.executable, CHECKOUT / "tests/rig/freezer.py", CONTROL_PLANE, 6444, 6443])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        try:
            assert process.stdout.readline() == "listening\n"
            yield process
        finally:
            process.kill()


def leads(controller):
    return "leading, as" in controller.log.read_text()


def test_one_replica_leads_and_the_other_takes_over_when_it_stops_or_dies(plane, namespace, tmp_path):
    first, second = (Controller(plane, tmp_path / str(number), address=f"127.0.0.{number}") for number in (1, 2))

    def is_up(address):
        ask = f"import urllib.request as web; web.urlopen('http://{address}:8080/healthz')"
        return not plane.run(sys.executable, "-c", ask, check=False).returncode

    with first.running():
        until(lambda: leads(first), "a leader")
        with second.running():
            until(lambda: is_up("127.0.0.2"), "the second replica")
            namespace.applied()
            assert second.log.read_text() == ""

            first.stop()
            until(lambda: leads(second), "the Lease to be handed over, before it could have run out", 12)
            first.log.write_text("")
            first.start()
        namespace.kubectl("delete", "service/qwen")
        until(lambda: namespace.get("service/qwen"), "a repair, once the Lease has run out", 60)
        assert leads(first)


def test_a_leader_that_is_cut_off_stops_before_another_starts(plane, namespace, proxy, tmp_path):
    first = Controller(plane, tmp_path / "1", server=PROXIED)
    second = Controller(plane, tmp_path / "2", address="127.0.0.2")
    with first.running():
        until(lambda: leads(first), "a leader")
        with second.running():
            proxy.send_signal(signal.SIGSTOP)
            until(lambda: "stands by" in first.log.read_text() or leads(second), "the term to end")
            assert not leads(second)
            until(lambda: leads(second), "the Lease to run out")

            proxy.send_signal(signal.SIGCONT)
            first.log.write_text("")
            second.stop()
            until(lambda: leads(first), "a second term")
            namespace.applied()
            first.stop()
    assert "Traceback" not in first.log.read_text()


def test_a_watch_that_falls_silent_is_replaced(plane, namespace, proxy, tmp_path):
    controller = Controller(plane, tmp_path, server=PROXIED)
    # Without a Lease, since losing that would also start every watch afresh.
    with controller.running("--lease=", f"--watch-namespace={namespace.name}"):
        namespace.applied()
        proxy.stdin.write("freeze\n")
        assert proxy.stdout.readline() == "frozen\n"

        namespace.kubectl("delete", "role/qwen-router")
        namespace.apply("other")
        until(lambda: namespace.get("role/qwen-router") and namespace.get("deploy/other-decode"), "both", 90)
        assert "starts afresh" not in controller.log.read_text()


def test_a_child_that_is_deleted_while_its_watch_expires_is_repaired(plane, namespace, tmp_path):
    roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/roles"
    with Controller(plane, tmp_path).running("--lease=", f"--watch-namespace={namespace.name}") as controller:
        namespace.applied()
        controller.process.send_signal(signal.SIGSTOP)
        version = json.loads(plane.kubectl("get", "--raw", roles).stdout)["metadata"]["resourceVersion"]
        # The first restart ends the operator's watches, and after the second the server has no event of the deletion.
        plane.restart_api_server()
        namespace.kubectl("delete", "role/qwen-router")
        plane.restart_api_server()
        resumed = plane.kubectl("get", "--raw", f"{roles}?watch=true&timeoutSeconds=5&resourceVersion={version}")
        assert json.loads(resumed.stdout)["object"]["code"] == 410

        controller.process.send_signal(signal.SIGCONT)
        until(lambda: namespace.get("role/qwen-router"), "the repair", 60)
        repaired = ("Normal", "Repaired", "Role qwen-router had been deleted")
        until(lambda: repaired in namespace.events(), "its Event")


def test_the_watches_go_on_after_the_leaderworkerset_crd_is_removed(plane, namespace, tmp_path):
    with Controller(plane, tmp_path).running(f"--watch-namespace={namespace.name}") as controller:
        with leader_worker_sets(namespace):
            namespace.applied(decode={"parallelism": {"nodes": 2, "tensor": 2}})
            until(lambda: namespace.list("leaderworkersets"), "the pool")
        namespace.condition("Valid", status="False")
        namespace.applied("other")
        controller.stop()
    assert "Traceback" not in controller.log.read_text()


def test_a_cluster_at_rest_is_not_read_again_until_a_secret_changes(plane, namespace, tmp_path):
    def reads():
        return requests(plane, "GET", "epdclusters"), requests(plane, "GET", "secrets")

    def has_rested():
        """The operator has read the three Secrets, and again, but not the resource."""
        nonlocal before
        now = reads()
        before = now if now[0] > before[0] else before
        return now[1] >= before[1] + 6

    with Controller(plane, tmp_path).running(f"--watch-namespace={namespace.name}"):
        namespace.applied()
        before = reads()
        until(has_rested, "a rest", 120)
        namespace.kubectl("delete", "secret/qwen-keyring")
        until(lambda: namespace.get("secret/qwen-keyring"), "the keyring, before the next resync at rest", 40)


async def test_kopf_gets_only_labelled_objects_and_writes_nothing_to_them(plane, namespace, monkeypatch):
    def create(name, **labels):
        namespace.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": labels}})

    def note(live, is_deleted):
        seen.append(live["metadata"]["name"])

    seen, stop, ours = [], threading.Event(), {"epd.dev/cluster": "none"}
    create("listed-other")
    create("listed", **ours)
    before = namespace.get("configmap/listed")
    monkeypatch.setattr(
        "kubernetes.aio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", plane.environment["KUBECONFIG"]
    )
    monkeypatch.setattr("os.environ", plane.environment)
    with plane.network():
        async with contextlib.aclosing(await Api.connect()) as api, asyncio.TaskGroup() as group:
            group.create_task(run_kopf(api, [namespace.name], note, stop))
            await eventually(lambda: seen, "the list")
            create("watched-other")
            create("watched", **ours)
            await eventually(lambda: "watched" in seen, "the event")
            stop.set()
    assert seen == ["listed", "watched"]
    assert namespace.get("configmap/listed") == before


def test_an_operator_for_one_namespace_outlives_the_api_server(plane, namespace, tmp_path):
    elsewhere = Namespace(plane)
    elsewhere.apply()
    with Controller(plane, tmp_path).running(f"--watch-namespace={namespace.name}") as controller:
        namespace.applied()
        plane.restart_api_server()

        namespace.kubectl("delete", "role/qwen-router")
        namespace.apply(decode={"replicas": 2})
        until(lambda: namespace.get("role/qwen-router") and namespace.pool("decode")["replicas"] == 2, "both", 60)
        assert controller.process.poll() is None
    assert "Traceback" not in controller.log.read_text()
    assert elsewhere.get("epd/qwen")["status"] == {"observedGeneration": -1}
