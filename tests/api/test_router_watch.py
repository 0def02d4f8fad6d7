"""A real router follows its pods in a real API server, with the rights that the operator gives it."""

import base64
import json
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from rig.tenant import running
from rig.wait import until

# Outside a pod, the ServiceAccount's files cannot be at their usual path.
ROUTER = """
import sys
from kubernetes.aio.config import incluster_config as files
files.SERVICE_TOKEN_FILENAME, files.SERVICE_CERT_FILENAME = sys.argv[1:]
from epd_router.__main__ import main
main()
"""


class Router:
    """It lacks the pods' cache key, so it names each ready pod in its log and calls none."""

    def __init__(self, plane, namespace, folder):
        self._namespace, self._token, self._log = namespace, folder / "token", folder / "log"
        config = json.loads(plane.kubectl("config", "view", "--raw", "--flatten", "-o", "json").stdout)
        cluster = config["clusters"][0]["cluster"]
        (authority := folder / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
        self.get_token("first")
        variables = {
            "KUBERNETES_SERVICE_HOST": urlsplit(cluster["server"]).hostname,
            "KUBERNETES_SERVICE_PORT": str(urlsplit(cluster["server"]).port),
            "EPD_ROUTER_CONFIG": json.dumps({"cluster": "qwen", "roles": ["prefill", "decode"]}),
            "EPD_NAMESPACE": namespace.name,
            "EPD_CACHE_KEY": "not the cluster's key",
            "EPD_LISTEN": "127.0.0.1:0",
        }
        with self._log.open("w") as log:
            command = plane.command([sys.executable, "-c", ROUTER, self._token, authority])
            self.process = subprocess.Popen(command, env=plane.environment | variables, stderr=log)

    def get_token(self, secret):
        """The token is valid for as long as the Secret of this name exists."""
        kubectl = self._namespace.kubectl
        deployment = until(lambda: self._namespace.get("deployment/qwen-router"), "the router's Deployment")
        account = deployment["spec"]["template"]["spec"]["serviceAccountName"]
        kubectl("create", "secret", "generic", secret)
        token = kubectl("create", "token", account, "--bound-object-kind=Secret", f"--bound-object-name={secret}")
        self._token.write_text(token.stdout.strip())

    def logs(self, text, timeout=60):
        until(lambda: text in self._log.read_text(), f"the router to log {text}", timeout)


def report_ready(namespace, role):
    (pod,) = until(lambda: namespace.list("pods", f"epd.dev/role={role}"), f"a {role} pod")
    status = running() | {"podIP": "127.0.0.2", "podIPs": [{"ip": "127.0.0.2"}]}
    namespace.patch(f"pod/{pod['metadata']['name']}", {"status": status}, "--subresource=status")


@pytest.fixture
def router(plane, namespace, tmp_path):
    namespace.applied(prefill={})
    report_ready(namespace, "decode")
    router = Router(plane, namespace, tmp_path)
    try:
        router.logs("Pod qwen-decode")
        yield router
    finally:
        router.process.kill()
        router.process.wait()
        print((tmp_path / "log").read_text())


def test_a_router_sees_a_pod_become_ready_within_half_of_its_memory_request(router, namespace):
    report_ready(namespace, "prefill")
    router.logs("Pod qwen-prefill")
    assert psutil.Process(router.process.pid).memory_info().rss < 128 << 20


@pytest.mark.full
def test_a_router_reads_a_new_token_once_its_own_is_refused(router, namespace):
    namespace.kubectl("delete", "secret", "first")
    router.logs("Unauthorized", timeout=120)
    router.get_token("second")
    report_ready(namespace, "prefill")
    router.logs("Pod qwen-prefill", timeout=120)
