"""The changelog's steps for clusters whose clients send no key, from what the release before API keys left behind."""

import json
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from compatibility import old_engines
from compatibility.pins import KEY, STORED
from rig.asking import CHAT
from rig.controller import SYSTEM
from rig.router_pods import RouterPods, generated_key
from rig.wait import until

POOLS = {"encoder": 1, "prefill": 1, "decode": 3}
ASKED = {"model": "qwen", "messages": [{"role": "user", "content": "Hello"}]}
LATER = "registry.example/epd:later"


def stored(name):
    return yaml.safe_load((STORED / "cluster" / f"{name}.yaml").read_text())


def restore(namespace):
    """The recorded cluster, as it was before it was suspended. No operator may be running."""
    resource = stored("resource")
    namespace.apply(**resource["spec"] | {"state": "Running"})
    namespace.patch("epd/qwen", {"status": resource["status"] | {"observedGeneration": 1}}, "--subresource=status")
    namespace.kubectl("create", "secret", "generic", "cache", f"--from-literal=key={KEY}")
    uid = namespace.get("epd/qwen")["metadata"]["uid"]
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": stored("router")["metadata"]}
    for child in account, *map(stored, ("keyring", *POOLS, "router")):
        was = child["metadata"]
        child["metadata"] = {key: was[key] for key in ("name", "labels")}
        child["metadata"]["ownerReferences"] = [was["ownerReferences"][0] | {"uid": uid}]
        if child["kind"] == "Deployment":
            del child["status"]
            child["metadata"]["annotations"] = {"epd.dev/record": was["annotations"]["epd.dev/record"]}
            replicas = int(was["annotations"]["epd.dev/resume-replicas"])
            del child["spec"]["replicas"]
        apply = ["apply", "--server-side", "--field-manager=epd-operator", "-f", "-"]
        namespace.kubectl(*apply, stdin=json.dumps(child))
        if child["kind"] == "Deployment":
            namespace.kubectl("scale", f"deploy/{was['name']}", f"--replicas={replicas}")
    for role, count in POOLS.items():
        namespace.report_pods(role, count=count)


def engines_in(namespace):
    pods = namespace.list("pods", "epd.dev/role!=router")
    templates = [each["spec"]["template"] for each in namespace.list("deployments", "epd.dev/role!=router")]
    return {pod["metadata"]["uid"] for pod in pods}, templates


class Clients:
    """Whenever they wait for something, they go on asking every router behind the Service."""

    def __init__(self, routers):
        self._routers, self.key, self.statuses = routers, None, []

    def ask(self):
        endpoints = self._routers.behind_the_service()
        statuses = [each.request(CHAT, ASKED, self.key).status for each in endpoints] or ["no router"]
        self.statuses += statuses
        return statuses

    def until(self, condition, what):
        until(lambda: self.ask() and condition(), what, 120)


@pytest.fixture(scope="module")
def no_operator(plane, controller):
    def until_it_leads():
        """An operator that has only just been started cannot yet stop in order."""
        query = ["-n", SYSTEM, "get", "lease/epd-operator", "--ignore-not-found", "-o=jsonpath={.spec.holderIdentity}"]
        until(lambda: plane.kubectl(*query).stdout, "the operator to lead", 60)

    until_it_leads()
    with controller.stopped():
        yield
    until_it_leads()


@pytest.fixture
def clients(no_operator, namespace, tmp_path):
    """The last release's cluster serves, and no operator runs until a test starts the next."""
    with ExitStack() as exits:
        restore(namespace)
        port = old_engines.listen(old_engines.Stack(), exits)
        pods = [old_engines.pod_at(stored(role), address) for address, role in old_engines.ADDRESSES.items()]
        routers = exits.enter_context(RouterPods(namespace, tmp_path, pods, port))
        until(routers.behind_the_service, "the last release's router")
        before = engines_in(namespace)
        yield Clients(routers)
        assert engines_in(namespace) == before


@contextmanager
def upgraded(controller):
    controller.start(f"--runtime-image={LATER}")
    try:
        yield
    finally:
        controller.stop()


def router_images(namespace):
    return [pod["spec"]["containers"][0]["image"] for pod in namespace.list("pods", "epd.dev/role=router")]


def says(namespace, reason):
    return any(each["reason"] == reason for each in namespace.get("epd/qwen")["status"]["conditions"])


@pytest.mark.parametrize("wants_keys", [True, False], ids=["keys", "none"])
def test_the_steps_fail_no_request_and_restart_no_engine(namespace, controller, clients, wants_keys):
    router = {"auth": "none"}
    clients.ask()
    if wants_keys:
        namespace.kubectl("create", "secret", "generic", "clients", "--from-literal=keys=ours")
        clients.key, router = "ours", {"apiKeySecretRef": {"name": "clients", "key": "keys"}}
        clients.ask()

    namespace.kubectl("annotate", "epd/qwen", "epd.dev/paused=true")
    with upgraded(controller):
        clients.until(lambda: says(namespace, "Paused"), "the new operator to see the pause")
        namespace.patch("epd/qwen", {"spec": {"router": router}})
        namespace.condition("Valid", status="True")
        clients.ask()
        assert LATER not in router_images(namespace)

        namespace.kubectl("annotate", "epd/qwen", "epd.dev/paused-")
        clients.until(lambda: router_images(namespace) == [LATER], "the router to be replaced")
        clients.until(lambda: says(namespace, "PodsReady"), "the cluster to be ready")

    assert set(clients.statuses) == {200}
    clients.key = None
    assert clients.ask() == [401 if wants_keys else 200]
    assert generated_key(namespace) is None


def test_without_the_steps_the_cluster_closes_to_all_but_the_generated_key(namespace, controller, clients):
    assert clients.ask() == [200]
    with upgraded(controller):
        clients.until(lambda: router_images(namespace) == [LATER], "the router to be replaced")
    assert clients.ask() == [401]
    clients.key = generated_key(namespace)
    assert clients.ask() == [200]


def test_a_runtime_image_that_refuses_the_new_settings_leaves_the_old_router_and_is_reported(
    namespace, controller, clients
):
    def new_pods():
        return [pod for pod in namespace.list("pods", "epd.dev/role=router") if pod["status"]["phase"] == "Pending"]

    (old,) = namespace.list("pods", "epd.dev/role=router")
    namespace.patch("epd/qwen", {"spec": {"runtimeImage": "registry.example/epd:7", "router": {"auth": "none"}}})
    with upgraded(controller):
        (new,) = until(new_pods, "a router with the new settings", 60)
        crashing = {"name": "router", "image": "", "imageID": "", "ready": False, "restartCount": 3}
        crashing["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
        crashing["lastState"] = {"terminated": {"exitCode": 1, "reason": "Error"}}
        status = {"status": {"phase": "Running", "containerStatuses": [crashing]}}
        namespace.patch(f"pod/{new['metadata']['name']}", status, "--subresource=status")
        assert new["metadata"]["name"] in namespace.condition("Degraded", reason="CrashLoop")["message"]
        assert "deletionTimestamp" not in namespace.get(f"pod/{old['metadata']['name']}")["metadata"]

        namespace.patch("epd/qwen", {"spec": {"runtimeImage": None}})
        until(lambda: sorted(router_images(namespace)) == ["registry.example/epd:7", LATER], "the next try", 60)
        clients.until(lambda: router_images(namespace) == [LATER], "the router to be replaced")
    assert set(clients.statuses) == {200}
