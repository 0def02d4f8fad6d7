"""One `epd run`, from its first check to its last process."""

import asyncio
import os
import signal
import sys
import tempfile
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from epd_operator.local import console
from epd_operator.local.commit import at_one_commit
from epd_operator.local.kubelet import run_replica
from epd_operator.local.network import SERVICE_HOST, reserve
from epd_operator.local.objects import CannotRun, Manifest, Objects
from epd_operator.local.plan import Planner, Pod
from epd_operator.local.pod_list import Roster
from epd_operator.local.reaper import Janitor

# A unix socket's path has 107 bytes. vLLM's names under TMPDIR take 37 of them, and our folders 21.
_LONGEST_TEMPORARY_ROOT = 48


def run(objects: list[Manifest], port: int) -> int:
    """Serve on 127.0.0.1:`port` until a signal says to stop. Returns the exit status."""
    status = 0
    try:
        if sys.platform != "linux":
            raise CannotRun("`epd run` needs Linux, where every address of 127.0.0.0/8 is loopback")
        with reserve(port):
            _run_in(_temporary_folder(), Objects(objects), port)
    except* CannotRun as errors:
        console.failure(_first_message(errors))
        status = 1
    return status


def _temporary_folder() -> Path:
    try:
        root = tempfile.gettempdir()
        # The connector's folder goes on PYTHONPATH, which cannot hold a colon.
        is_fit = len(os.fsencode(root)) <= _LONGEST_TEMPORARY_ROOT and os.pathsep not in root
        return Path(tempfile.mkdtemp(prefix="epd-", dir=root if is_fit else "/tmp"))
    except OSError as error:
        raise CannotRun(f"cannot make a temporary folder for the pods: {error}") from None


def _run_in(folder: Path, objects: Objects, port: int) -> None:
    with closing(Janitor(folder)) as janitor:
        planner = Planner(objects, folder, port)
        pods = planner.pods()
        for claim in planner.claims():
            console.progress(f"the claim {claim!r} is an empty folder for this run; a hostPath keeps its files")
        with suppress(asyncio.CancelledError):
            asyncio.run(_serve(pods, Roster(pods, planner.pods_file), janitor, folder, port))


async def _serve(pods: list[Pod], roster: Roster, janitor: Janitor, folder: Path, port: int) -> None:
    _stop_on_signals()
    pods = await at_one_commit(pods, folder / "commit", janitor)
    engines = [pod for pod in pods if not pod.is_router]
    routers = [pod for pod in pods if pod.is_router]
    async with asyncio.TaskGroup() as group:
        # The router comes last, so that whoever finds the port open also finds every engine behind it.
        for stage in engines, routers:
            for _, members in groupby(stage, lambda pod: pod.replica):
                group.create_task(run_replica(list(members), roster, janitor))
            await roster.until_ready(stage)
        console.progress(f"serving on http://{SERVICE_HOST}:{port}/v1")


def _stop_on_signals() -> None:
    loop, serving = asyncio.get_running_loop(), asyncio.current_task()
    assert serving

    def stop() -> None:
        if not serving.cancelling():
            console.progress("stopping")
            serving.cancel()

    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # under nohup it is
        loop.add_signal_handler(signal.SIGHUP, stop)


def _first_message(error: BaseException) -> str:
    return _first_message(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error)
