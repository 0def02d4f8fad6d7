"""Follows the work that one cluster's routers have, for as long as something depends on it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import aiohttp

from epd_connector.contracts.router_api import DEMAND_PATH, Demand
from epd_operator.controller.conditions import Fault
from epd_operator.controller.observe.routers import Router
from epd_operator.kube.objects import is_terminating, name_of
from epd_operator.render import Object

_PERIOD = 2
_STALE_AFTER = 10
_MISSED_AFTER = 30


@dataclass(frozen=True)
class DemandReport:
    """Summed over the routers that answered."""

    pools: Mapping[str, float] = field(default_factory=dict)
    pods: Mapping[str, int] = field(default_factory=dict)
    is_whole: bool = False
    taken: float = 0


class DemandWatch:
    def __init__(self, session: aiohttp.ClientSession, notify: Callable[[], None]) -> None:
        self._session, self._notify = session, notify
        self._routers: list[Router] = []
        self._task: asyncio.Task[NoReturn] | None = None
        self._reading = DemandReport()
        self._silent: dict[str, float] = {}
        """The routers that do not answer, and since when."""

    def follow(self, routers: list[Router]) -> DemandReport:
        """Returns the latest, without waiting. `notify` is called after each new one."""
        self._routers = routers
        self._task = self._task or asyncio.create_task(self._keep_asking())
        return self._reading if time.monotonic() < self._reading.taken + _STALE_AFTER else DemandReport()

    def faults(self, pods: Iterable[Object]) -> list[Fault]:
        ending = {name_of(pod) for pod in pods if is_terminating(pod)}
        return [
            Fault("NoFigures", f"pod {name} does not report its work, so no pool is scaled down")
            for name, since in sorted(self._silent.items())
            if name not in ending and time.monotonic() > since + _MISSED_AFTER
        ]

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task, self._reading, self._silent = None, DemandReport(), {}

    async def _keep_asking(self) -> NoReturn:
        while True:
            routers, start = self._routers, time.monotonic()
            answers = await asyncio.gather(*(each.ask(self._session, "GET", DEMAND_PATH, Demand) for each in routers))
            pools: dict[str, float] = defaultdict(float)
            pods: dict[str, int] = defaultdict(int)
            for answer in filter(None, answers):
                for role, work in answer.pools.items():
                    pools[role] += work
                for name, calls in answer.pods.items():
                    pods[name] += calls
            missing = [router.name for router, answer in zip(routers, answers, strict=True) if not answer]
            self._silent = {name: self._silent.get(name, start) for name in missing}
            self._reading = DemandReport(dict(pools), dict(pods), bool(routers) and not missing, start)
            self._notify()
            await asyncio.sleep(_PERIOD)
