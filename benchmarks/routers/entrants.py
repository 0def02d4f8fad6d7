"""This starts the backends and each router, as their own documentation does. They need a network of their own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.routers.backends import HOSTS, PORT
from epd_connector.contracts.labels import CLUSTER_LABEL, POOLS_ANNOTATION, PROTOCOL, PROTOCOL_LABEL, ROLE_LABEL
from rig import paths
from rig.wait import until

OURS, EXAMPLE, RUST = "ours", "vLLM's example proxy", "vllm-router"


@dataclass(frozen=True)
class Entrant:
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """Return the CPU time of all its threads, in and out of the kernel."""
        return sum(self.process.cpu_times()[:2])


def get(host: str, port: int, path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{host}:{port}{path}", timeout=5) as response:
            return bytes(response.read()) or b" "
    return None


@contextlib.contextmanager
def _running(argv: Sequence[object], variables: Mapping[str, str], ready: tuple[str, int, str]) -> Iterator[Entrant]:
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with tempfile.TemporaryFile("w+") as log:
        argv = [sys.executable, *map(str, argv)]
        process = subprocess.Popen(argv, env=environment | dict(variables), stdout=log, stderr=log)
        try:
            until(lambda: process.poll() is not None or get(*ready), f"{argv} to start", 120)
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{argv} ended:\n{log.read()[-4000:]}")
            yield Entrant(ready[1], psutil.Process(process.pid))
        finally:
            process.kill()
            process.wait()


def backends() -> contextlib.AbstractContextManager[Entrant]:
    return _running(["-m", "benchmarks.routers.backends"], {}, (HOSTS["decode"], PORT, "/health"))


@contextlib.contextmanager
def ours(port: int, each: int = 1, split: str = "always") -> Iterator[Entrant]:
    """Start our router with so many engines in each pool, which are all the same backend."""
    pods = [
        {
            "metadata": {
                "name": f"{role}-{index}",
                "labels": {CLUSTER_LABEL: "bench", ROLE_LABEL: role, PROTOCOL_LABEL: str(PROTOCOL)},
                "annotations": {POOLS_ANNOTATION: ",".join(HOSTS)},
            },
            "status": {"podIP": host, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        for role, host in HOSTS.items()
        for index in range(each)
    ]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "pods.json")).write_text(json.dumps({"items": pods}))
        variables = {
            "EPD_ROUTER_CONFIG": json.dumps({"cluster": "bench", "roles": list(HOSTS), "split": split}),
            "EPD_CACHE_KEY": "the benchmark's key",
            "EPD_PODS_FILE": str(file),
            "EPD_LISTEN": f"127.0.0.1:{port}",
        }
        with _running(["-m", "epd_router"], variables, ("127.0.0.1", port, "/ready")) as entrant:
            yield entrant


def example(port: int) -> contextlib.AbstractContextManager[Entrant]:
    pools = [f"--{role.removesuffix('r')}-servers-urls=http://{host}:{PORT}" for role, host in HOSTS.items()]
    argv = [paths.EXAMPLE_PROXY, "--host=127.0.0.1", f"--port={port}", *pools]
    return _running(argv, {}, ("127.0.0.1", port, "/health"))


def rust(port: int) -> contextlib.AbstractContextManager[Entrant]:
    pools = [word for role in ("prefill", "decode") for word in (f"--{role}", f"http://{HOSTS[role]}:{PORT}")]
    argv = ["-m", "vllm_router.launch_router", "--host=127.0.0.1", f"--port={port}", "--vllm-pd-disaggregation", *pools]
    argv += ["--policy=round_robin", "--log-level=warning", "--prometheus-host=127.0.0.1"]
    return _running(argv, {"PYTHONPATH": str(paths.RIVAL_PACKAGES)}, ("127.0.0.1", port, "/health"))
