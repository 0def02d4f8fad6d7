"""A kubelet for routers on a control plane that has no node: each router pod runs as a real process."""

import base64
import json
from contextlib import ExitStack
from itertools import count

from epd_connector.contracts.labels import PROTOCOL
from epd_operator.kube.objects import protocol_of
from epd_operator.local.objects import Objects
from epd_operator.local.plan import Planner
from rig.asking import Endpoint
from rig.run import Logged, free_port
from rig.tenant import running


def generated_key(namespace):
    data = (namespace.get("secret/qwen-api-key") or {}).get("data", {})
    return base64.b64decode(data["keys"]).decode() if "keys" in data else None


class RouterPods(ExitStack):
    """Each process has the variables and volumes of its pod, but for its address and where it finds its engines."""

    def __init__(self, namespace, folder, engine_port=8000):
        super().__init__()
        self._namespace, self._folder, self._numbers = namespace, folder, count()
        self._engine_port, self._running = engine_port, {}
        self._pods_file = folder / "pods.json"
        self.publish([])

    def publish(self, engines):
        """Give the routers these pods, in the place of their watch."""
        (draft := self._pods_file.with_suffix(".new")).write_text(json.dumps({"items": engines}))
        draft.replace(self._pods_file)

    def can_run(self, pod):
        """Return whether the pod's image is this checkout."""
        return protocol_of(pod) == PROTOCOL

    def behind_the_service(self):
        """Starts the new pods and stops those that have gone. Returns an endpoint for each that is left."""
        pods = {pod["metadata"]["name"]: pod for pod in self._namespace.list("pods", "epd.dev/role=router")}
        pods = {name: pod for name, pod in pods.items() if self.can_run(pod)}
        for name in self._running.keys() - pods.keys():
            self._running.pop(name)[0].stop()
        for name in pods.keys() - self._running.keys():
            self._running[name] = self._start(pods[name])
            self._namespace.patch(f"pod/{name}", {"status": running()}, "--subresource=status")
        return [endpoint for _, endpoint in self._running.values()]

    def _start(self, pod):
        workload = {"kind": "Deployment", "metadata": pod["metadata"], "spec": {"template": _without_token(pod)}}
        secrets, port = json.loads(self._namespace.kubectl("get", "secrets", "-o", "json").stdout)["items"], free_port()
        planner = Planner(Objects([workload, *secrets]), self._folder / str(next(self._numbers)), port)
        (container,) = planner.pods()[0].containers
        config = json.loads(container.environment["EPD_ROUTER_CONFIG"]) | {"engine_port": self._engine_port}
        variables = {"EPD_ROUTER_CONFIG": json.dumps(config), "EPD_PODS_FILE": str(self._pods_file)}
        process = Logged(container.argv, container.environment | variables)
        self.enter_context(process)
        endpoint = Endpoint(f"http://127.0.0.1:{port}")
        process.until(lambda: endpoint.responds("/ready"), "the router to be ready", 60)
        return process, endpoint


def _without_token(pod):
    """The API server adds the ServiceAccount's token, which a router that reads its pods from a file has no use for."""
    (container,) = pod["spec"]["containers"]
    volumes = [each for each in pod["spec"]["volumes"] if not each["name"].startswith("kube-api-access-")]
    mounts = [each for each in container["volumeMounts"] if not each["name"].startswith("kube-api-access-")]
    return pod | {"spec": pod["spec"] | {"volumes": volumes, "containers": [container | {"volumeMounts": mounts}]}}
