"""This module probes a container, and runs it once as a process group that is read by line and ends as a whole."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from epd_operator.local.objects import CannotRun, Manifest
from epd_operator.local.reaper import Reaper

_EAGER_PERIOD = 0.1
GRACE = 10.0
_GRACE_FOR_CHILDREN = 2.0
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Probe:
    """A probe is an `httpGet` with its period, timeout and failure threshold."""

    url: str
    period: float
    timeout: float
    failures: int

    async def passes(self) -> bool:
        try:
            async with aiohttp.request(
                "GET", self.url, allow_redirects=False, timeout=aiohttp.ClientTimeout(total=self.timeout)
            ) as response:
                return 200 <= response.status < 400
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def until_passing(self) -> None:
        """Wait until the probe passes. It asks more often than the period, because someone is watching a terminal."""
        while not await self.passes():  # noqa: ASYNC110 (another process has no event to wait on)
            await asyncio.sleep(_EAGER_PERIOD)

    async def until_failing(self) -> None:
        in_a_row = 0
        while in_a_row < self.failures:
            await asyncio.sleep(self.period)
            in_a_row = 0 if await self.passes() else in_a_row + 1


def read_probe(container: Manifest, kind: str, host: str, port: int | None) -> Probe | None:
    """Return a container's probe. `port` replaces its own, for the container that listens in the Service's place."""
    probe = container.get(kind)
    if probe is None:
        return None
    if "httpGet" not in probe:
        raise CannotRun(f"the {kind} of the container {container['name']} must be an httpGet outside a cluster")
    request = probe["httpGet"]
    named = {entry.get("name"): entry["containerPort"] for entry in container.get("ports", [])}
    return Probe(
        url=f"http://{host}:{port or named.get(request['port'], request['port'])}{request.get('path', '/')}",
        period=probe.get("periodSeconds", 10),
        timeout=probe.get("timeoutSeconds", 1),
        failures=probe.get("failureThreshold", 3),
    )


@dataclass(frozen=True)
class Container:
    """A container is a command line, its environment and its probes."""

    name: str
    argv: list[str]
    environment: dict[str, str]
    startup: Probe | None
    readiness: Probe | None
    liveness: Probe | None


class _Lines(asyncio.Protocol):
    def __init__(self, on_line: Callable[[str], None]) -> None:
        self.ended = asyncio.Event()
        self._on_line = on_line
        self._unfinished = b""

    def data_received(self, data: bytes) -> None:
        # A progress bar ends its lines with a carriage return.
        *lines, self._unfinished = (self._unfinished + data).replace(b"\r", b"\n").split(b"\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines, self._unfinished = [*lines, self._unfinished], b""
        for line in filter(None, lines):
            self._on_line(line.decode(errors="replace"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        self.ended.set()


@asynccontextmanager
async def running(
    container: Container, on_line: Callable[[str], None], reaper: Reaper
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Start the container, and leave nothing of it on the way out."""
    # With a pipe of asyncio's making, `wait` would also wait for every child that inherited it.
    read_end, write_end = os.pipe()
    lines = _Lines(on_line)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: lines, os.fdopen(read_end, "rb", 0))
    try:
        process = await _spawn(container, write_end)
        reaper.watch(process.pid)
        try:
            yield process
        finally:
            await _end(process, lines.ended)
            reaper.forget(process.pid)
    finally:
        pipe.close()


async def _spawn(container: Container, output: int) -> asyncio.subprocess.Process:
    try:
        return await asyncio.create_subprocess_exec(
            *container.argv,
            env=container.environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise CannotRun(f"cannot start {container.argv[0]}: {error}") from None
    finally:
        os.close(output)


async def _end(process: asyncio.subprocess.Process, output_ended: asyncio.Event) -> None:
    """The first process is asked alone, as in a pod, so that it can stop its children in its own order."""
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), GRACE)
        # Python's resource tracker ignores this signal, and removes the others' shared memory once they are gone.
        with suppress(ProcessLookupError, TimeoutError):
            os.killpg(process.pid, signal.SIGTERM)
            await asyncio.wait_for(output_ended.wait(), _GRACE_FOR_CHILDREN)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(process.wait(), output_ended.wait()), _GRACE_FOR_CHILDREN)
