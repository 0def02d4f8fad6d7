"""This module has engines that only give vLLM's shapes, and a real router process in front of them."""

import base64
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import zmq

from rig.wait import until

API_KEY = "a client's key"
ADDRESSES = {"127.0.0.2": "encoder", "127.0.0.3": "encoder", "127.0.0.4": "prefill", "127.0.0.5": "decode"}

# No route lists all the others, so aiohttp is asked as the router starts.
_ROUTER = """
import json, runpy, sys
from aiohttp import web

async def setup(runner, original=web.AppRunner.setup):
    with open(sys.argv[1], "w") as file:
        json.dump([f"{each.method} {each.resource.canonical}" for each in runner.app.router.routes()], file)
    await original(runner)

web.AppRunner.setup = setup
runpy.run_module("epd_router", run_name="__main__")
"""


class _Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._respond(200, {"data": [{"id": "qwen"}]} if self.path == "/v1/models" else {})

    def do_POST(self):
        stack, role = self.server.stack, ADDRESSES[self.server.server_address[0]]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stack.calls.append((role, self.headers, body))
        if role in stack.broken:
            status, response = 500, {"error": {"message": "broken", "code": 500}}
        else:
            choice = {"message": {"content": role}, "finish_reason": "stop"}
            status, response = 200, {"choices": [choice], **stack.handoff(role, body)}
        self._respond(status, response)

    def _respond(self, status, response):
        data = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Stack:
    def __init__(self):
        self.calls, self.broken = [], set()

    def handoff(self, role, body):
        is_offered = any(name.startswith("uuid:") for name in body.get("ec_transfer_params", ()))
        report = {"epd_report": {"bytes": 64, "seconds": 0.002, "failure": None, "complete": is_offered}}
        if role == "encoder":
            entry = {"modality": "image", "item_indices": [0], "metadata": {"image_grid_thw": [[1, 4, 4]]}}
            offer = {"lease": "item", "peer": self.peer, "size": 64}
            return {"ec_transfer_params": {f"uuid:{body['messages'][0]['content'][0]['uuid']}": entry | {"epd": offer}}}
        ticket = {"lease": "pages", "peers": [self.peer], "tokens": 9, "prompt": "p", "lease_timeout": 120.0}
        pages = {"do_remote_prefill": True, "epd": ticket} if role == "prefill" else report
        return {"ec_transfer_params": report, "kv_transfer_params": pages}

    def request(self, method, path, body=None, key=API_KEY, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            own = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
            connection.request(method, path, body and json.dumps(body), own | (headers or {}))
            response = connection.getresponse()
            response.body = response.read()
        finally:
            connection.close()
        return response

    def ask(self, image, headers=None, **fields):
        url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        body = {"model": "qwen", "messages": [{"role": "user", "content": content}], **fields}
        self.calls.clear()
        return self.request("POST", "/v1/chat/completions", body, headers=headers)


def listen(stack, exits):
    """Start the engines and return their HTTP port. They share one control port, which nobody reads."""
    port = 0
    for address in ADDRESSES:
        server = exits.enter_context(ThreadingHTTPServer((address, port), _Engine))
        server.stack, port = stack, server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        exits.callback(server.shutdown)
    control = exits.enter_context(exits.enter_context(zmq.Context()).socket(zmq.PULL))
    control.linger = 0
    control_port = control.bind_to_random_port("tcp://127.0.0.1")
    stack.peer = {"host": "127.0.0.1", "control": control_port, "data": control_port}
    return port


def pod_at(deployment, address):
    template = deployment["spec"]["template"]
    status = {"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
    return template | {"metadata": template["metadata"] | {"name": f"{ADDRESSES[address]}-{address}"}, "status": status}


@contextmanager
def serving(children, key, folder):
    """Run the router of these rendered children, with the engines in the place of their pods."""
    deployments = {
        each["metadata"]["labels"]["epd.dev/role"]: each for each in children if each["kind"] == "Deployment"
    }
    stack, pods, routes, log = Stack(), folder / "pods", folder / "routes", folder / "log"
    items = [pod_at(deployments[role], address) for address, role in ADDRESSES.items()]
    pods.write_text(json.dumps({"items": items}))
    (folder / "keys").write_text(API_KEY)
    (container,) = deployments["router"]["spec"]["template"]["spec"]["containers"]
    config = json.loads(next(each["value"] for each in container["env"] if each["name"] == "EPD_ROUTER_CONFIG"))
    with ExitStack() as exits:
        config |= {"engine_port": listen(stack, exits), "api_keys_file": str(folder / "keys")}
        config |= {"metrics_port": None, "split": "always"}
        variables = {"EPD_ROUTER_CONFIG": json.dumps(config), "EPD_CACHE_KEY": key, "EPD_PODS_FILE": str(pods)}
        variables = os.environ | variables | {"EPD_LISTEN": "127.0.0.1:0"}
        output = exits.enter_context(log.open("w"))
        router = subprocess.Popen([sys.executable, "-c", _ROUTER, routes], env=variables, stdout=output, stderr=output)
        exits.enter_context(router)
        exits.callback(router.kill)

        def listening():
            assert router.poll() is None, log.read_text()
            return re.search(r"Listening on port (\d+)", log.read_text())

        stack.port = int(until(listening, "the router to listen")[1])
        stack.routes = json.loads(routes.read_text())
        until(lambda: stack.request("GET", "/ready").status == 200, "the router to list its pods")
        yield stack
