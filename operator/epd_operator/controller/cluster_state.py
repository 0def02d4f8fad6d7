"""This module has what the operator keeps of a cluster between reconciles. A new leader can do without it."""

import math
from collections.abc import Callable

import aiohttp

from epd_operator.api.cluster import EPDCluster
from epd_operator.api.status import LastValid
from epd_operator.controller.apply.keys import Keys
from epd_operator.controller.apply.writer import LastApplied
from epd_operator.controller.autoscaling.executor import Autoscaler
from epd_operator.controller.last_valid import resource_of
from epd_operator.controller.observe.revision import PoolRevision
from epd_operator.controller.observe.routers import DemandWatch
from epd_operator.controller.observe.transfers import Transfers
from epd_operator.controller.rollout.desired_state import DesiredState
from epd_operator.controller.sleep.planner import Sleep
from epd_operator.kube.api import Api
from epd_operator.kube.objects import Address
from epd_operator.render import Names, Object
from epd_operator.validation.validate import parse_stored, validate_stored


class ClusterState:
    """This holds one cluster's cached results and background tasks."""

    def __init__(self, live: Object, api: Api, session: aiohttp.ClientSession, notify: Callable[[], None]) -> None:
        """`notify` asks for another reconcile."""
        metadata = live["metadata"]
        self.uid: str = metadata["uid"]
        self.generation: int = metadata["generation"]
        self.validation = validate_stored(live)
        self._parsed: tuple[LastValid, EPDCluster | None] | None = None
        self.desired: DesiredState | None = None
        self.keys = Keys(api, Names(metadata["name"], metadata["namespace"]))
        self.settled: dict[Address, LastApplied] = {}
        self.revisions: dict[str, PoolRevision] = {}
        self.saw_a_pod_end = -math.inf
        self.autoscaler = Autoscaler()
        self.transfers = Transfers(session, notify)
        self.demand = DemandWatch(session, notify)
        self.sleep = Sleep(session, notify)

    def catch_up(self, live: Object) -> None:
        """Drop what was worked out from an earlier generation of the spec."""
        if self.generation != live["metadata"]["generation"]:
            self.generation, self.validation, self.desired = live["metadata"]["generation"], validate_stored(live), None
            self.keys.invalidate()

    def cluster_of(self, valid: LastValid, live: Object) -> EPDCluster | None:
        """Return the resource with that spec. It is not validated again, as this release may have more checks."""
        if self._parsed is None or self._parsed[0] != valid:
            self._parsed, self.desired = (valid, parse_stored(resource_of(valid, live))), None
        return self._parsed[1]

    def close(self) -> None:
        for busy in self.transfers, self.demand, self.sleep:
            busy.stop()
