"""This module keeps one replica's containers running, and its pods' readiness true to their probes."""

import asyncio
import json
import os
import signal
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from epd_operator.local import console
from epd_operator.local.container import Container, running
from epd_operator.local.objects import CannotRun, Manifest
from epd_operator.local.plan import Pod
from epd_operator.local.reaper import Reaper

_FIRST_STARTS = 2
"""A kubelet tries for ever, but here someone waits for the error, and each try may load a model."""
_FIRST_BACKOFF = 0.5
_MAX_BACKOFF = 30.0
_STEADY_AFTER = 60.0

_T = TypeVar("_T")


class PodList:
    """The list publishes the pods and their readiness in the file that the router reads in place of the API server."""

    def __init__(self, pods: Sequence[Pod], file: Path) -> None:
        self._pods = [pod for pod in pods if not pod.is_router]  # a lone router has no peer, and not its pod's port
        self._file = file
        self._ready: set[tuple[str, str]] = set()
        self._changed = asyncio.Event()
        self._publish()

    def set_ready(self, pod: Pod, container: Container, ready: bool) -> None:
        was_ready = self._is_ready(pod)
        (self._ready.add if ready else self._ready.discard)((pod.name, container.name))
        if self._is_ready(pod) != was_ready:
            self._publish()
            self._changed.set()
            console.progress(f"{pod.name} is {'ready' if ready else 'not ready'}")

    async def until_ready(self, pods: Sequence[Pod]) -> None:
        while not all(map(self._is_ready, pods)):
            self._changed.clear()
            await self._changed.wait()

    def _is_ready(self, pod: Pod) -> bool:
        return all((pod.name, container.name) in self._ready for container in pod.containers)

    def _publish(self) -> None:
        draft = self._file.with_suffix(".new")
        pods = {"apiVersion": "v1", "kind": "PodList", "items": list(map(self._item, self._pods))}
        draft.write_bytes(os.fsencode(json.dumps(pods, ensure_ascii=False)))
        draft.replace(self._file)

    def _item(self, pod: Pod) -> Manifest:
        condition = {"type": "Ready", "status": str(self._is_ready(pod))}
        return {
            "metadata": pod.metadata,
            "spec": {"containers": [{"name": name, "ports": ports} for name, ports in pod.ports.items()]},
            "status": {"phase": "Running", "podIP": pod.address, "conditions": [condition]},
        }


async def run_replica(pods: list[Pod], pod_list: PodList, reaper: Reaper) -> None:
    """Run a replica. A lone pod's containers restart singly, and those of a leader and its followers all together."""
    for pod in pods:
        for container in pod.init_containers:
            await _Supervisor(pod, container, pod_list, reaper).run_to_completion()
    everyone = [_Supervisor(pod, container, pod_list, reaper) for pod in pods for container in pod.containers]
    async with asyncio.TaskGroup() as group:
        for together in [everyone] if len(pods) > 1 else [[each] for each in everyone]:
            group.create_task(_keep_running(together))


async def _keep_running(together: list["_Supervisor"]) -> NoReturn:
    clock = asyncio.get_running_loop().time
    failures = 0
    while True:
        started = clock()
        ended, ending = await _first(*(each.run_once() for each in together))
        was_ever_ready = all(each.was_ever_ready for each in together)
        failures = 1 if was_ever_ready and clock() - started > _STEADY_AFTER else failures + 1
        if not was_ever_ready and failures >= _FIRST_STARTS:
            ended.give_up(f"{ended.pod.name} never became ready in {failures} starts: it {ending}")
        backoff = min(_MAX_BACKOFF, _FIRST_BACKOFF * 2 ** min(failures - 1, 16))
        console.progress(f"{ended.pod.name} {ending}; restarting in {backoff:g} s")
        await asyncio.sleep(backoff)


class _Supervisor:
    def __init__(self, pod: Pod, container: Container, pod_list: PodList, reaper: Reaper) -> None:
        self.pod = pod
        self._container = container
        self._pod_list = pod_list
        self._reaper = reaper
        self._log = console.LogTail()
        self.was_ever_ready = False

    async def run_to_completion(self) -> None:
        async with running(self._container, self._on_line, self._reaper) as process:
            status = await process.wait()
        if status:
            self.give_up(f"{self.pod.name}: the init container {self._container.name} {_ending(status)}")

    async def run_once(self) -> tuple[Self, str]:
        """Run the container until it ends or fails a probe, and say which."""
        self._log = console.LogTail()
        async with running(self._container, self._on_line, self._reaper) as process:
            console.progress(f"started {self.pod.name} at {self.pod.address}, pid {process.pid}")
            try:
                return self, await _first(_exit_of(process), self._probe())
            finally:
                self._pod_list.set_ready(self.pod, self._container, ready=False)

    async def _probe(self) -> str:
        """Follow the probes, and return only when one calls for a restart."""
        if startup := self._container.startup:
            allowed = startup.period * startup.failures
            try:
                await asyncio.wait_for(startup.until_passing(), allowed)
            except TimeoutError:
                return f"did not start within {allowed:g} s"
        return await _first(self._follow_readiness(), self._follow_liveness())

    async def _follow_readiness(self) -> NoReturn:
        probe = self._container.readiness
        while True:
            if probe:
                await probe.until_passing()
            self.was_ever_ready = True
            self._pod_list.set_ready(self.pod, self._container, ready=True)
            await (probe.until_failing() if probe else asyncio.Event().wait())
            self._pod_list.set_ready(self.pod, self._container, ready=False)

    async def _follow_liveness(self) -> str:
        probe = self._container.liveness
        if probe:
            await probe.until_passing()  # in place of initialDelaySeconds
        await (probe.until_failing() if probe else asyncio.Event().wait())
        return "failed its liveness probe"

    def _on_line(self, line: str) -> None:
        self._log.add(line)
        console.output(self.pod.name, line)

    def give_up(self, message: str) -> NoReturn:
        log = "".join(f"\n  {line}" for line in self._log.lines)
        raise CannotRun(f"{message}. Its log ends:{log}" if log else f"{message}, and printed nothing")


async def _first(*contenders: Coroutine[Any, Any, _T]) -> _T:
    tasks = [asyncio.create_task(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _exit_of(process: asyncio.subprocess.Process) -> str:
    return _ending(await process.wait())


def _ending(status: int) -> str:
    return (
        f"exited with status {status}"
        if status >= 0
        else f"was ended by signal {-status} ({signal.strsignal(-status)})"
    )
