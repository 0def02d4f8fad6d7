"""Starts and stops each stack."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.stacks import commands
from epd_operator.cli.inputs import load
from rig.asking import Endpoint
from rig.run import free_port
from rig.wait import until

OURS, EXAMPLE, PLAIN = "Ours", "vLLM's E/P/D", "One plain vLLM"
START_TIMEOUT = 1800


@dataclass(frozen=True)
class Stack:
    name: str
    url: str
    decoders: Sequence[str] = ()
    """The URLs of the engines that must get their KV cache from another."""
    consumers_log: Callable[[], str] = str
    """What the engines that must encode nothing have printed."""


class Servers:
    def __init__(self, file: str, proxy: Sequence[str], logs: Path) -> None:
        inputs = load([file])
        self.cluster, self._others = inputs.clusters[0], inputs.others
        self._file, self._proxy, self._logs = file, proxy, logs
        if len(self.cluster.spec.pools) != 3:
            sys.exit(f"{file} needs an encoder, a prefill and a decode pool, as vLLM's own stack has them")
        if any(pool.parallelism.nodes > 1 for pool in self.cluster.spec.pools.values()):
            sys.exit(f"{file} has engines that span nodes, and this runs on one")
        self.device = self.cluster.spec.engine.profile.buffer_device
        logs.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def ours(self) -> Iterator[Stack]:
        port, log = free_port(), self._logs / "ours.log"
        with _process([Path(sys.executable).with_name("epd"), "run", self._file, f"--port={port}"], {}, log) as run:
            _until_healthy(url := f"http://127.0.0.1:{port}", run, log, "/ready")
            decoders = re.findall(r"(?m)^epd: started \S+-decode-\d+ at (\S+),", log.read_text())
            yield Stack(
                OURS,
                url,
                [f"http://{address}:8000" for address in decoders],
                lambda: "".join(re.findall(r"(?m)^\S+-(?:prefill|decode)-\d+ \| .*\n", log.read_text())),
            )

    @contextmanager
    def plain(self) -> Iterator[Stack]:
        with self._stock_engines(free_port()) as engines:
            engine = next(one for one in engines if one.role == "decode")
            with self._serving("plain", [engine]):
                yield Stack(PLAIN, engine.url)

    @contextmanager
    def example(self) -> Iterator[Stack]:
        port = free_port()
        with ExitStack() as running:
            in_memory = Path(running.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            stock = running.enter_context(self._stock_engines(port))
            engines = [commands.with_vllms_connectors(engine, in_memory, self.device) for engine in stock]
            logs = running.enter_context(self._serving("example", engines))
            urls = {role: [one.url for one in engines if one.role == role] for role in self.cluster.spec.pools}
            pools = [f"--{role.removesuffix('r')}-servers-urls={','.join(each)}" for role, each in urls.items()]
            argv = [sys.executable, *self._proxy, "--host=127.0.0.1", f"--port={port}", *pools]
            proxy = running.enter_context(_process(argv, {}, log := self._logs / "example-proxy.log"))
            _until_healthy(url := f"http://127.0.0.1:{port}", proxy, log)
            consumers = [log for engine, log in zip(engines, logs, strict=True) if engine.role != "encoder"]
            yield Stack(EXAMPLE, url, urls["decode"], lambda: "".join(map(Path.read_text, consumers)))

    @contextmanager
    def _stock_engines(self, port: int) -> Iterator[list[commands.Engine]]:
        with tempfile.TemporaryDirectory(prefix="epd-") as folder:
            yield commands.stock_engines(self.cluster, self._others, Path(folder), port)

    @contextmanager
    def _serving(self, stack: str, engines: Sequence[commands.Engine]) -> Iterator[list[Path]]:
        logs = [self._logs / f"{stack}-{engine.name}.log" for engine in engines]
        with ExitStack() as running:
            started = [
                (engine.url, running.enter_context(_process(engine.argv, engine.environment, log)), log)
                for engine, log in zip(engines, logs, strict=True)
            ]
            for each in started:
                _until_healthy(*each)
            yield logs


@contextmanager
def _process(argv: Sequence[object], variables: Mapping[str, str], log: Path) -> Iterator[subprocess.Popen]:
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, argv)),
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _until_healthy(url: str, process: subprocess.Popen, log: Path, path: str = "/health") -> None:
    def is_healthy() -> bool:
        if process.poll() is not None:
            sys.exit(f"{log.read_text()[-3000:]}\nA server ended while starting. Its log is {log}.")
        return Endpoint(url).responds(path)

    until(is_healthy, f"the server that writes {log}", START_TIMEOUT)
