"""Traefik with its default settings finds a real router by our Ingress and the operator's Service.

The engine is a stand-in, which can keep a stream going for as long as a test needs.
"""

import asyncio
import contextlib
import json
import os
import subprocess

import aiohttp
import pytest

from rig.kube_programs import TRAEFIK
from rig.kube_state import CONTROL_PLANE
from rig.paths import CHECKOUT
from rig.router_stack import Response, Stack
from rig.stand_in_engine import DONE, ROLE, token
from rig.tenant import running
from rig.wait import eventually, until

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to join the cluster's network"),
]
GATEWAY = CHECKOUT / "deploy/gateway"
ROUTER_ADDRESS = CONTROL_PLANE
"""An EndpointSlice may not have a loopback address."""
SECONDS = 100
"""Longer than Traefik's timeouts for reading a request (60 s) and for an idle connection to a backend (90 s)."""


@pytest.fixture
def node(namespace):
    """A pod is in its Service's EndpointSlice only if its node exists."""
    metadata = {"name": namespace.name}
    namespace.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"unschedulable": True}})
    yield namespace.name
    namespace.kubectl("delete", "node", namespace.name)


@pytest.fixture
def traefik(plane, namespace, node, tmp_path):
    """Its URL in the cluster's network."""
    namespace.applied(router={"replicas": 1, "podTemplate": {"spec": {"nodeName": node}}})
    (pod,) = until(lambda: namespace.list("pods", "epd.dev/role=router"), "a router pod")
    status = running() | {"podIP": ROUTER_ADDRESS, "podIPs": [{"ip": ROUTER_ADDRESS}]}
    namespace.patch(f"pod/{pod['metadata']['name']}", {"status": status}, "--subresource=status")
    kind = {"apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": {"name": "traefik"}}
    namespace.kubectl(
        "apply", "-f", "-", stdin=json.dumps(kind | {"spec": {"controller": "traefik.io/ingress-controller"}})
    )
    namespace.kubectl("apply", "-f", GATEWAY / "ingress.yaml")
    options = [
        "--entryPoints.web.address=127.0.0.1:8081",
        f"--providers.kubernetesIngress.namespaces={namespace.name}",
        "--global.checkNewVersion=false",
    ]
    with subprocess.Popen(plane.command([TRAEFIK, *options]), env=plane.environment, cwd=tmp_path) as process:
        try:
            yield "http://127.0.0.1:8081"
        finally:
            process.kill()


async def test_a_long_stream_passes_unbuffered_and_whole_and_only_the_api_is_published(plane, traefik):
    async with contextlib.AsyncExitStack() as exits:
        exits.enter_context(plane.network())
        stack = Stack(exits)
        await stack.start(["decode"], {}, {}, {"EPD_LISTEN": "0.0.0.0:8000"})
        client = await exits.enter_async_context(aiohttp.ClientSession(traefik, headers={"Host": "qwen.example.com"}))

        async def status_of(path):
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with client.get(path) as response:
                    return response.status

        async with asyncio.timeout(120):
            while await status_of("/v1/models") != 200:  # noqa: ASYNC110 (the condition is another process's)
                await asyncio.sleep(0.2)
        assert ((await stack.request("GET", "/metrics")).status, await status_of("/metrics")) == (200, 404)

        stack.decode.stream(ROLE, token("first "), "wait")
        async with client.post("/v1/chat/completions", json=stack.chat(stream=True)) as response:
            await response.content.readuntil(b"first ")
            response.close()
        await eventually(lambda: stack.decode.aborted == 1, "the client's hang-up to reach the engine")

        # Last, because Kubernetes soon takes a node that has no kubelet out of service.
        words = [f"{number} " for number in range(SECONDS)]
        ticks = (step for word in words for step in (1.0, token(word)))
        stack.decode.stream(ROLE, token("first "), "wait", ticks, token("", "stop"), DONE)
        async with client.post("/v1/chat/completions", json=stack.chat(stream=True)) as response:
            # The engine says no more until the client has this.
            body = await asyncio.wait_for(response.content.readuntil(b"first "), 30)
            stack.decode.resume.set()
            body += await response.content.read()
        assert body.endswith(DONE)
        assert Response(response.status, response.headers, body).text == "".join(["first ", *words])
