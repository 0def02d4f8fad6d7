"""A stack is a real router on loopback, in front of stand-in engines whose pods a test can change."""

import asyncio
import base64
import copy
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.labels import PROTOCOL, PROTOCOL_LABEL
from epd_router.app import Router
from epd_router.engine_client.engine import Description
from epd_router.settings import Settings
from rig.stand_in_engine import DONE, ROLE, StandIn, event, listen, response, token
from rig.wait import eventually

KEY = "a key for the router's tests"


def pod(name, role="decode", address="127.0.0.1", fingerprint="f1", ready=True, cluster="qwen", ports=None, **metadata):
    labels = {"epd.dev/cluster": cluster, "epd.dev/role": role, "epd.dev/fingerprint": fingerprint}
    labels[PROTOCOL_LABEL] = str(PROTOCOL)
    named = [{"name": port_name, "containerPort": port} for port_name, port in (ports or {}).items()]
    return {
        "metadata": {"name": name, "labels": labels, **metadata},
        "spec": {"containers": [{"name": "vllm", "ports": named}]},
        "status": {"podIP": address, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


@dataclass
class Response:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def route(self):
        return self.headers["x-epd-route"]

    @property
    def error(self):
        return self.json["error"]["message"]

    @property
    def events(self):
        return [json.loads(one[6:]) for one in self.body.removesuffix(DONE).split(b"\n\n") if one]

    @property
    def text(self):
        if self.body.startswith(b"data:"):
            return "".join(one["choices"][0]["delta"]["content"] for one in self.events if "choices" in one)
        return self.json["choices"][0]["message"]["content"]


class Stack:
    """Engines are attributes: `decode` is the first of its role, `decode2` the second."""

    ROLE, DONE = ROLE, DONE
    token, event, response = staticmethod(token), staticmethod(event), staticmethod(response)

    def __init__(self, exits):
        self._exits = exits
        self._routers = AsyncExitStack()
        self.engines, self.released, self._pods, self._sites = [], [], {}, {}
        self.release_keys = {}

    async def start(self, names, fingerprints, config, variables):
        port = 0
        for index, name in enumerate(names):
            engine = StandIn(name, name.rstrip("0123456789"), fingerprints.get(name, "f1"))
            address = f"127.0.0.{index + 2}"
            self._sites[name], port = await listen(self._exits, engine.handle, address, port)
            self._pods[name] = pod(name, engine.role, address, engine.fingerprint)
            self.engines.append(engine)
            setattr(self, name, engine)
        config = {"cluster": "qwen", "roles": [one.role for one in self.engines], "engine_port": port, **config}
        config.setdefault("split", "always")
        told = {"pools": ",".join(config["roles"]), "encoder-connector": config.pop("encoder_connector", "bundled")}
        for each in self._pods.values():
            each["metadata"]["annotations"] = {f"epd.dev/{name}": value for name, value in told.items()}
        self.environment = {
            "EPD_ROUTER_CONFIG": json.dumps(config),
            "EPD_CACHE_KEY": KEY,
            "EPD_NAMESPACE": "default",
            "EPD_LISTEN": "127.0.0.1:0",
            **variables,
        }
        self.settings = Settings.from_environment(self.environment)
        await self._exits.enter_async_context(self._routers)
        await self._start_router()
        self.session = await self._exits.enter_async_context(aiohttp.ClientSession())

    async def _start_router(self):
        self.router = Router(self.settings, self._release)
        self._list()
        self.url = f"http://127.0.0.1:{await self._routers.enter_async_context(self.router.serving())}"

    def _release(self, key, handle):
        self.released.append(handle.lease)
        self.release_keys[handle.lease] = key.id

    def released_by(self, name):
        return [lease for lease in self.released if lease.startswith(f"{name}/")]

    @property
    def pod_list(self):
        return json.dumps({"items": list(self._pods.values())}).encode()

    def remove(self, *names):
        for name in names:
            del self._pods[name]
        self._list()

    def _list(self):
        """Describe new pods in the router's place, so that a test can use them at once and sees only its own calls."""
        self.router.pods.replace(self.pod_list)
        for engine in self.router.endpoints.undescribed():
            self.router.endpoints.describe(engine, Description(frozenset({"qwen"})))

    def rejoin(self, *names):
        """The router asks these pods what they serve, as it does each that becomes ready."""
        others = [pod for name, pod in self._pods.items() if name not in names]
        self.router.pods.replace(json.dumps({"items": others}).encode())
        self.router.pods.replace(self.pod_list)

    async def described(self):
        await eventually(lambda: not self.router.endpoints.is_joining, "the pods' descriptions")

    def address(self, name):
        return self._pods[name]["status"]["podIP"]

    def declare_ports(self, name, ports):
        self._pods[name]["spec"] = pod(name, ports=ports)["spec"]
        self._list()

    def declare_ranks(self, name, count):
        self.annotate(name, data_ranks=str(count))

    def annotate(self, *names, **annotations):
        named = {f"epd.dev/{name.replace('_', '-')}": value for name, value in annotations.items()}
        for name in names:
            self._pods[name]["metadata"].setdefault("annotations", {}).update(named)
        self._list()

    def set_status(self, name, **status):
        self._pods[name]["status"] |= status
        self._list()

    def set_ready(self, name, ready):
        self.set_status(name, conditions=[{"type": "Ready", "status": str(ready)}])

    async def verification(self, key=KEY):
        headers = {"Authorization": f"Bearer {ClusterKey(key).operator_token()}"}
        return await self.request("POST", "/epd/verify", headers=headers)

    async def demand(self, *fields):
        headers = {"Authorization": f"Bearer {ClusterKey(KEY).operator_token()}"}
        demand = (await self.request("GET", "/epd/demand", headers=headers)).json
        return {field: demand[field] for field in fields or ("pools", "pods")}

    async def waiting(self, count):
        async with asyncio.timeout(30):
            while await self.metric("epd_router_requests_waiting") != count:
                pass

    def wake(self, name):
        del self._pods[name]["metadata"]["annotations"]["epd.dev/asleep"]
        self._list()

    async def verified_as(self, state):
        """Ask as the operator does, until the response has this state."""
        async with asyncio.timeout(30):
            while (response := (await self.verification()).json)["state"] != state:
                pass
        return response

    async def stop(self):
        await self._routers.aclose()

    async def another_router(self):
        """Start one with the same pods, and nothing else in common."""
        other = copy.copy(self)
        await other._start_router()
        return other

    def list_router(self, name, address):
        self._pods[name] = pod(name, "router", ports={"http": int(address.rpartition(":")[2])})
        self._list()

    async def unplug(self, name):
        """The pod stays listed, but refuses connections."""
        await self._sites[name].stop()

    @staticmethod
    def image(content=b"an image", **fields):
        url = content if isinstance(content, str) else "data:image/png;base64," + base64.b64encode(content).decode()
        return {"type": "image_url", "image_url": {"url": url}, **fields}

    @staticmethod
    def chat(*parts, **fields):
        return {"model": "qwen", "messages": [{"role": "user", "content": list(parts) or "hello"}], **fields}

    async def ask(self, *parts, **fields):
        return await self.request("POST", "/v1/chat/completions", json=self.chat(*parts, **fields))

    async def request(self, method, path, **options):
        if isinstance(options.get("data"), bytes | str):
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        async with self.session.request(method, self.url + path, **options) as response:
            return Response(response.status, response.headers, await response.read())

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.request("GET", "/metrics")).body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
