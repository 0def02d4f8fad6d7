"""A branch or tag stays at the commit that the cluster first loaded, on a real API server."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from api.test_download import end_download
from epd_operator.local.objects import Objects
from epd_operator.local.variables import container_variables, expand
from rig.wait import until

pytestmark = pytest.mark.full

A, B = "a" * 40, "b" * 40
BRANCH = {"name": "org/qwen", "revision": "stable"}

# Stands in for a router, on the loopback of the control plane's own network.
ROUTER = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = open(sys.argv[1], "rb").read()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)
http.server.HTTPServer(("127.0.2.1", 8000), Handler).serve_forever()
"""


def pods(namespace, role):
    return {pod["metadata"]["name"]: pod for pod in namespace.list("pods", f"epd.dev/role={role}")}


def revision_of(namespace, pod):
    """What the pod's command would be given, if a kubelet started it now."""
    (container,) = pod["spec"]["containers"]
    of_config_maps = [each for each in container["env"] if "configMapKeyRef" in each.get("valueFrom", {})]
    variables = container_variables({"env": of_config_maps}, pod, Objects(namespace.list("configmaps")))
    args = [expand(arg, variables.values) for arg in container["args"]]
    return "".join(arg.removeprefix("--revision=") for arg in args if arg.startswith("--revision="))


def revisions(namespace, role):
    return sorted(revision_of(namespace, pod) for pod in pods(namespace, role).values())


def recorded(namespace):
    return namespace.get("epd/qwen")["status"].get("commits", {})


@contextmanager
def engines_report(plane, namespace, file, commits):
    file.write_text(json.dumps({"state": "pending", "message": "", "pods": sorted(commits), "commits": commits}))
    with subprocess.Popen(plane.command([sys.executable, "-c", ROUTER, file]), stderr=subprocess.DEVNULL) as router:
        try:
            place = {"status": {"podIP": "127.0.2.1", "podIPs": [{"ip": "127.0.2.1"}]}}
            namespace.patch(f"pod/{min(pods(namespace, 'router'))}", place, "--subresource=status")
            yield
        finally:
            router.kill()


def test_later_pods_load_the_commit_of_the_first_whatever_is_lost(plane, namespace, controller, tmp_path):
    model = {"name": "org/qwen"}
    namespace.serving(model=model)
    namespace.condition("Valid", reason="Valid")
    (first,) = pods(namespace, "decode")
    assert revisions(namespace, "decode") == [""]

    with engines_report(plane, namespace, tmp_path / "answer", {first: A}):
        until(lambda: recorded(namespace) == {"org/qwen": A}, "the commit in the status")
    namespace.applied(model=model, decode={"replicas": 2})
    until(lambda: revisions(namespace, "decode") == [A, A], "a second pod, and both at that commit")
    assert first in pods(namespace, "decode")

    (entry,) = namespace.get("configmap/qwen-commits")["data"]
    namespace.patch("configmap/qwen-commits", {"data": {entry: B}})
    until(lambda: revisions(namespace, "decode") == [A, A], "the edit to be undone")
    namespace.patch("epd/qwen", {"status": {"commits": None}}, "--subresource=status")
    until(lambda: recorded(namespace) == {"org/qwen": A}, "the status to be restored")

    namespace.applied(model=model, state="Suspended")
    until(lambda: not pods(namespace, "decode"), "every engine to stop")
    with controller.stopped():
        namespace.kubectl("delete", "configmap/qwen-commits")
    namespace.applied(model=model, decode={"replicas": 1, "args": ["--max-num-seqs=8"]})
    assert set(until(lambda: revisions(namespace, "decode"), "an engine")) == {A}


def test_the_download_decides_before_any_engine_starts_and_another_revision_resolves_anew(namespace):
    model = BRANCH | {"volume": {"claimName": "models"}}
    namespace.applied(model=model, prefill={})
    assert until(lambda: revisions(namespace, "download"), "the Job's pod") == ["stable"]
    end_download(namespace, message=A)
    assert until(lambda: revisions(namespace, "decode"), "an engine") == [A]
    namespace.start("router", "prefill", "decode")

    namespace.applied(model=model | {"revision": "next"}, prefill={})
    assert revision_of(namespace, end_download(namespace, message=B)) in ("next", B)
    until(lambda: revisions(namespace, "prefill") == [B], "the first pool to roll")
    assert revisions(namespace, "decode") == [A]
    assert recorded(namespace) == {"org/qwen@stable": A, "org/qwen@next": B}

    namespace.start("prefill")
    until(lambda: revisions(namespace, "decode") == [B], "the second pool to roll")
    namespace.start("decode", "router")
    until(lambda: recorded(namespace) == {"org/qwen@next": B}, "the old commit to be forgotten")

    namespace.applied(model=model | {"revision": "next", "volume": {"claimName": "larger"}}, prefill={})
    assert revision_of(namespace, end_download(namespace, message=B)) == B


def test_a_commit_in_the_spec_needs_no_record_once_the_old_pods_are_gone(namespace):
    namespace.serving(model=BRANCH, decode={"replicas": 2})
    namespace.applied(model=BRANCH | {"revision": B}, decode={"replicas": 2})
    until(lambda: revisions(namespace, "decode") == [B, "stable"], "an old pod and a new one")
    namespace.start("decode", "router")
    until(lambda: not namespace.list("configmaps"), "the ConfigMap to go")


def test_first_pods_that_raced_are_replaced_one_at_a_time(plane, namespace, tmp_path):
    namespace.serving(model=BRANCH, encoder={}, decode={"replicas": 3})
    (encoder,), (stray, *others) = pods(namespace, "encoder"), sorted(pods(namespace, "decode"))

    with engines_report(plane, namespace, tmp_path / "answer", {encoder: B, stray: B} | dict.fromkeys(others, A)):
        until(lambda: stray not in pods(namespace, "decode"), "the first stray to go")
        until(lambda: encoder in namespace.condition("Degraded", reason="MixedWeights")["message"], "the next's name")
        assert encoder in pods(namespace, "encoder")

        namespace.start("decode")
        until(lambda: encoder not in pods(namespace, "encoder"), "the second stray to go")
        namespace.start("encoder")
        namespace.condition("Degraded", status="False")
    assert set(others) < pods(namespace, "decode").keys()
    assert revisions(namespace, "encoder") + revisions(namespace, "decode") == [A] * 4


def test_the_last_pod_that_can_respond_stays_and_is_named(plane, namespace, tmp_path):
    namespace.applied(model=BRANCH | {"volume": {"claimName": "models"}})
    end_download(namespace, message=A)
    until(lambda: pods(namespace, "decode"), "an engine")
    namespace.start("router", "decode")
    (only,) = pods(namespace, "decode")

    with engines_report(plane, namespace, tmp_path / "answer", {only: B}):
        message = namespace.condition("Degraded", status="True", reason="MixedWeights")["message"]
    assert all(word in message for word in (only, A, B))
    assert only in pods(namespace, "decode")
