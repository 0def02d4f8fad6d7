"""A real router on loopback, in front of stand-in engines that can be told to fail."""

import asyncio
import base64
import copy
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.labels import PROTOCOL, PROTOCOL_LABEL
from epd_router.app import serving
from epd_router.engine_client.engine import Description
from epd_router.engine_client.keyring import Keyring
from epd_router.settings import Settings
from epd_router.state.endpoints import EndpointRegistry
from rig.wait import eventually

KEY = "a key for the router's tests"
PEER = {"host": "127.0.0.1", "control": 1, "data": 2}
NIXL_PEER = {"remote_engine_id": "e", "remote_host": "127.0.0.1", "remote_port": 1, "remote_block_ids": [[7]]}
ROLES = ("encoder", "prefill", "decode")


def pod(name, role="decode", address="127.0.0.1", fingerprint="f1", ready=True, cluster="qwen", ports=None, **metadata):
    labels = {"epd.dev/cluster": cluster, "epd.dev/role": role, "epd.dev/fingerprint": fingerprint}
    labels[PROTOCOL_LABEL] = str(PROTOCOL)
    named = [{"name": port_name, "containerPort": port} for port_name, port in (ports or {}).items()]
    return {
        "metadata": {"name": name, "labels": labels, **metadata},
        "spec": {"containers": [{"name": "vllm", "ports": named}]},
        "status": {"podIP": address, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


class StandIn:
    """Answers in vLLM's shapes. Each of `faults` takes the place of one answer."""

    def __init__(self, name, role, fingerprint):
        self.name, self.role, self.fingerprint = name, role, fingerprint
        self.calls, self.paths, self.headers, self.faults, self.visits = [], [], [], [], []
        self.metadata = {"image_grid_thw": [[1, 4, 4]]}
        self.names, self.max_model_len, self.loaded = ["qwen"], None, {}
        self.dry_runs, self.fails_dry_runs = [], False
        self.recomputed = None
        self.received = 64
        self.metrics = lambda: ""
        self.speaks_nixl = self.is_aborting = False
        self.aborted = self.probes = 0
        self.loop_runs, self.drains = True, False
        self.resume = asyncio.Event()

    @property
    def parts(self):
        return self.calls[-1]["messages"][0]["content"]

    def refuse(self, status, message="no"):
        async def fault(request):
            return web.json_response({"error": {"message": message, "code": status}}, status=status)

        self.faults.append(fault)

    def answer(self, **fields):
        async def fault(request):
            return web.json_response(fields)

        self.faults.append(fault)

    def stream(self, *steps):
        """A step is bytes to send, an event to send, "wait" or "die"."""
        self.faults.append(lambda request: self._stream(request, steps))

    def pause(self):
        async def fault(request):
            await self.resume.wait()
            return await self._healthy(request, await request.json())

        self.faults.append(fault)

    async def handle(self, request):
        if request.path == "/epd/dry-run":
            self.dry_runs.append(await request.json())
            return web.json_response({"refused": self.fails_dry_runs})
        self.visits.append(request.path)
        if request.path == "/v1/models":
            more = {"max_model_len": self.max_model_len} if self.max_model_len else {}
            return web.json_response({"object": "list", "data": [{"id": name, **more} for name in self.names]})
        if request.path == "/epd/loaded":
            return web.json_response(self.loaded) if self.loaded is not None else web.Response(status=404)
        if request.path == "/metrics":
            return web.Response(text=self.metrics())
        if request.path == "/health_generate":
            self.probes += 1
            reason = "probe_failed" if self.drains else "probe_timeout"
            return web.json_response({"reason": reason}, status=200 if self.loop_runs and not self.drains else 503)
        body = await (request.json() if request.content_type == "application/json" else request.post())
        self.calls.append(body)
        self.paths.append(request.path)
        self.headers.append(request.headers)
        try:
            return await (self.faults.pop(0)(request) if self.faults else self._healthy(request, body))
        except asyncio.CancelledError:
            self.aborted += 1
            raise

    async def _healthy(self, request, body):
        if self.is_aborting:
            return web.json_response({"choices": [{"message": {"content": ""}, "finish_reason": "abort"}]})
        if body.get("stream"):
            return await self._stream(request, [ROLE, token(self.name), token("", "stop"), DONE])
        ec, kv = (self._report(body.get(name)) for name in ("ec_transfer_params", "kv_transfer_params"))
        lease = f"{self.name}/{len(self.calls)}"
        if self.role == "encoder":
            part = body["messages"][0]["content"][0]
            entry = {"modality": part["type"].removesuffix("_url"), "item_indices": [0], "metadata": self.metadata}
            pushes = body.get("ec_transfer_params", {}).get("ec_items")
            handle = pushes[0] if pushes else {"epd": {"lease": lease, "peer": PEER, "size": 64}}
            ec = {f"uuid:{part['uuid']}": {**entry, **handle}}
        if body.get("kv_transfer_params", {}).get("do_remote_decode"):
            ticket = {"lease": lease, "peers": [PEER], "tokens": 9, "prompt": "p", "lease_timeout": 60}
            handle = {**NIXL_PEER, "remote_request_id": lease} if self.speaks_nixl else {"epd": ticket}
            kv = {"do_remote_prefill": True, **handle, "remote_prefill_cached_tokens": 3}
        if request.path == "/v1/responses":
            return web.json_response(response(self.name, ec_transfer_params=ec, kv_transfer_params=kv))
        choices = [{"message": {"content": self.name}, "finish_reason": "stop"}]
        return web.json_response({"choices": choices, "ec_transfer_params": ec, "kv_transfer_params": kv})

    def _report(self, params):
        if params and params.get("epd_report"):
            return {"epd_report": {"bytes": self.received, "seconds": 0.002, "failure": self.recomputed}}
        return None

    async def _stream(self, request, steps):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for step in steps:
            if step == "wait":
                await self.resume.wait()
            elif step == "die":
                request.transport.close()
            else:
                await stream.write(step if isinstance(step, bytes) else event(step))
        return stream


def response(text, tokens=1, **fields):
    """An answer of the Responses API."""
    return {
        "status": "completed",
        "output": [{"content": [{"text": text}]}],
        "usage": {"output_tokens": tokens},
        **fields,
    }


def event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return name.encode() + b"data: " + json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode() + b"\n\n"


def token(text, finish_reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}


ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}]}
DONE = b"data: [DONE]\n\n"


@dataclass
class Answer:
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
        self._router = AsyncExitStack()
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
        self._roster = self._new_roster()
        self.remove()
        await self._exits.enter_async_context(self._router)
        port = await self._router.enter_async_context(serving(self.settings, self._roster, self._release))
        self.url = f"http://127.0.0.1:{port}"
        self.session = await self._exits.enter_async_context(aiohttp.ClientSession())

    def _new_roster(self):
        return EndpointRegistry(self.settings.config, Keyring(self.settings.key, self.settings.config.keyring_folder))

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
        """Describes new pods in the router's place, so that a test can use them at once and sees only its own calls."""
        self._roster.replace(self.pod_list)
        for engine in self._roster.undescribed():
            self._roster.describe(engine, Description(frozenset({"qwen"})))

    def rejoin(self, *names):
        """The router asks these pods what they serve, as it does each that becomes ready."""
        others = [pod for name, pod in self._pods.items() if name not in names]
        self._roster.replace(json.dumps({"items": others}).encode())
        self._roster.replace(self.pod_list)

    async def described(self):
        await eventually(lambda: not self._roster.is_joining, "the pods' descriptions")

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

    async def demand(self):
        headers = {"Authorization": f"Bearer {ClusterKey(KEY).operator_token()}"}
        return (await self.request("GET", "/epd/demand", headers=headers)).json

    async def holding(self, count):
        async with asyncio.timeout(30):
            while await self.metric("epd_router_requests_waiting") != count:
                pass

    def wake(self, name):
        del self._pods[name]["metadata"]["annotations"]["epd.dev/asleep"]
        self._list()

    async def verified_as(self, state):
        """Asks as the operator does, until the answer has this state."""
        async with asyncio.timeout(30):
            while (answer := (await self.verification()).json)["state"] != state:
                pass
        return answer

    async def stop(self):
        await self._router.aclose()

    async def another_router(self):
        """With the same pods, and nothing else in common."""
        other = copy.copy(self)
        other._roster = self._new_roster()
        other.remove()
        port = await self._router.enter_async_context(serving(self.settings, other._roster, self._release))
        other.url = f"http://127.0.0.1:{port}"
        return other

    async def unplug(self, name):
        """The pod stays listed, but refuses connections."""
        await self._sites[name].stop()

    @staticmethod
    def image(content=b"a picture", **fields):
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
            return Answer(response.status, response.headers, await response.read())

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.request("GET", "/metrics")).body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def listen(exits, handler, address="127.0.0.1", port=0, tls=None):
    app = web.Application(client_max_size=1 << 27)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
    await runner.setup()
    exits.push_async_callback(runner.cleanup)
    site = web.TCPSite(runner, address, port, ssl_context=tls)
    await site.start()
    return site, runner.addresses[0][1]


@pytest.fixture(autouse=True)
def no_system_certificates(monkeypatch):
    """Loading them would take a third of most tests' time."""
    monkeypatch.setenv("SSL_CERT_FILE", "")


@pytest.fixture
async def exits():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start(exits):
    async def start(*names, fingerprints=None, variables=None, **config):
        stack = Stack(exits)
        await stack.start(names or ROLES, fingerprints or {}, config, variables or {})
        return stack

    return start


@pytest.fixture
async def stack(start):
    return await start()


@pytest.fixture
def serve(exits):
    """Serve a handler on loopback, and return its HOST:PORT."""

    async def serve(handler, tls=None):
        _, port = await listen(exits, handler, tls=tls)
        return f"127.0.0.1:{port}"

    return serve


@pytest.fixture(name="pod")
def pod_fixture():
    return pod
