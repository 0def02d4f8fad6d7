"""Keeps one pod's containers running, and its readiness true to their probes."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, NoReturn

from epd_operator.local import console
from epd_operator.local.janitor import Janitor
from epd_operator.local.log_end import LogEnd
from epd_operator.local.objects import CannotRun
from epd_operator.local.plan import Container, Pod
from epd_operator.local.process import running
from epd_operator.local.roster import Roster

_FIRST_STARTS = 2
"""A kubelet tries for ever, but here someone waits for the error, and each try may load a model."""
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_STEADY_AFTER = 60.0


async def run_pod(pod: Pod, roster: Roster, janitor: Janitor) -> None:
    for container in pod.init_containers:
        await _Supervisor(pod, container, roster, janitor).run_to_completion()
    async with asyncio.TaskGroup() as group:
        for container in pod.containers:
            group.create_task(_Supervisor(pod, container, roster, janitor).keep_running())


class _Supervisor:
    def __init__(self, pod: Pod, container: Container, roster: Roster, janitor: Janitor) -> None:
        self._pod = pod
        self._container = container
        self._roster = roster
        self._janitor = janitor
        self._log = LogEnd()
        self._was_ever_ready = False

    async def run_to_completion(self) -> None:
        async with running(self._container, self._on_line, self._janitor) as process:
            status = await process.wait()
        if status:
            self._give_up(f"{self._pod.name}: the init container {self._container.name} {_ending(status)}")

    async def keep_running(self) -> NoReturn:
        clock = asyncio.get_running_loop().time
        failures = 0
        while True:
            started = clock()
            ending = await self._run_once()
            failures = 1 if self._was_ever_ready and clock() - started > _STEADY_AFTER else failures + 1
            if not self._was_ever_ready and failures >= _FIRST_STARTS:
                self._give_up(f"{self._pod.name} never became ready in {failures} starts: it {ending}")
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(failures - 1, 16))
            console.progress(f"{self._pod.name} {ending}; restarting in {pause:g} s")
            await asyncio.sleep(pause)

    async def _run_once(self) -> str:
        """Returns how it ended."""
        self._log = LogEnd()
        async with running(self._container, self._on_line, self._janitor) as process:
            console.progress(f"started {self._pod.name} at {self._pod.address}, pid {process.pid}")
            ending = await _first(_exit_of(process), self._probe())
            self._roster.mark(self._pod, self._container, ready=False)
        return ending

    async def _probe(self) -> str:
        """Returns only when a probe calls for a restart."""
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
            self._was_ever_ready = True
            self._roster.mark(self._pod, self._container, ready=True)
            await (probe.until_failing() if probe else asyncio.Event().wait())
            self._roster.mark(self._pod, self._container, ready=False)

    async def _follow_liveness(self) -> str:
        probe = self._container.liveness
        if probe:
            await probe.until_passing()  # in place of initialDelaySeconds
        await (probe.until_failing() if probe else asyncio.Event().wait())
        return "failed its liveness probe"

    def _on_line(self, line: str) -> None:
        self._log.add(line)
        console.output(self._pod.name, line)

    def _give_up(self, message: str) -> NoReturn:
        log = "".join(f"\n  {line}" for line in self._log.lines)
        raise CannotRun(f"{message}. Its log ends:{log}" if log else f"{message}, and printed nothing")


async def _first(*contenders: Coroutine[Any, Any, str]) -> str:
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
