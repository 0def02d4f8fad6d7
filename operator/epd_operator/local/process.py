"""This module runs a container once, as a process group whose output is read by line and which ends as a whole."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from epd_operator.local.objects import CannotRun
from epd_operator.local.plan import Container
from epd_operator.local.reaper import Reaper

GRACE = 10.0
_GRACE_FOR_CHILDREN = 2.0
_LONGEST_LINE = 1 << 16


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
