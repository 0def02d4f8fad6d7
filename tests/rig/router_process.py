"""A router as a process of its own under a memory cap, in front of the stand-in engines of a unit test's stack."""

import asyncio
import os
import re
import resource
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from rig.wait import eventually

MIB = 1 << 20
ADVISED_MEMORY = 1024 * MIB
"""What the manual advises for a router with the default limits."""


class RouterProcess:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        self.port = 0

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def peak_memory(self):
        """The most bytes that it has had resident."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10

    async def logged(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return await eventually(found, f"the router to log {pattern}", timeout=120)


@asynccontextmanager
async def router_process(stack, cap=ADVISED_MEMORY):
    """Run a router with the stack's settings and pods, and point the stack's `url`, `ask` and `metric` at it.

    An allocation past `cap` bytes fails, and so does the test if the router has died, run out of memory or passed it.
    """
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "log")
        process = _start(stack, Path(folder, "pods.json"), log_file, cap)
        try:
            router = RouterProcess(process, log_file)
            router.port = int((await router.logged(r"Listening on port (\d+)"))[1])
            stack.url = f"http://127.0.0.1:{router.port}"
            await router.logged("joined")
            yield router
            assert process.poll() is None, router.log
            assert "MemoryError" not in router.log
            assert router.peak_memory < cap
        finally:
            process.kill()
            await asyncio.to_thread(process.wait)


def _start(stack, pods, log_file, cap):
    pods.write_bytes(stack.pod_list)
    environment = os.environ | stack.environment | {"EPD_PODS_FILE": str(pods)}
    with log_file.open("wb") as log:
        process = subprocess.Popen([sys.executable, "-m", "epd_router"], env=environment, stderr=log)
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
    return process
