"""The one idempotent pass over a cluster: read, check, render, apply, report. No event carries any state into it."""

import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from epd_operator.controller.children.commits import keep_commits
from epd_operator.controller.children.writer import Children
from epd_operator.controller.events import Events
from epd_operator.controller.loop.mirror import Mirror
from epd_operator.controller.memory import Memory
from epd_operator.controller.observe.demand import Reading
from epd_operator.controller.observe.routers import routers_among
from epd_operator.controller.observe.workloads import Workload, min_ready_of
from epd_operator.controller.rollout.step import Outstanding, Rollout
from epd_operator.controller.rollout.strays import Strays
from epd_operator.controller.rollout.suspension import suspension
from epd_operator.controller.rollout.target import Target
from epd_operator.controller.status.building import build_status, differs
from epd_operator.controller.status.conditions import INVALID, PAUSED, conditions, is_paused
from epd_operator.controller.verdicts import Obstacle, Verdict
from epd_operator.kube.api import Api, Refused
from epd_operator.kube.objects import is_ending, reference_to, role_of
from epd_operator.kube.pods import is_draining, key_id_of
from epd_operator.render import Names, Object
from epd_operator.render.names import follower_role
from epd_operator.render.workload_kinds import GROUPS, WORKLOAD_KINDS
from epd_operator.spec import EPDCluster, Problem, Review, Spec
from epd_operator.spec.fields.status import UNSEEN, reported_pods
from epd_operator.spec.plan.pod_layout import EVERY_ROLE

_SCHEDULER_BACKOFF = 15
"""Seconds after a pod has gone, in which the scheduler gives its place to one that waits."""

_NO_GROUPS = "needs the LeaderWorkerSet controller and its CRD; install it from lws.sigs.k8s.io, or use one node"


@dataclass(frozen=True)
class Installation:
    runtime_image: str
    namespace: str | None


class Pass:
    def __init__(self, api: Api, mirror: Mirror, installation: Installation, live: Object, memory: Memory) -> None:
        memory.catch_up(live)
        self._api, self._installation, self._live, self._memory = api, installation, live, memory
        self._review = _with_what_is_missing(memory.review, mirror)
        self._events, self._now = Events(live), datetime.now(UTC)
        self._children = Children(api, mirror, live, memory.settled, self._events)
        self._is_paused = is_paused(live)
        self._commits: dict[str, str] = live.get("status", {}).get("commits", {})
        self._loaded = memory.transfers.commits(self._children.pods)

    async def run(self) -> None:
        memory, earlier = self._memory, self._live.get("status", UNSEEN)
        if any(is_draining(pod, self._now) for pod in self._children.pods if role_of(pod) != "router"):
            memory.saw_a_pod_end = time.monotonic()
        acted_on = (UNSEEN | earlier)["observedGeneration"] if self._is_paused else memory.generation
        try:
            await memory.keys.recall()
            outstanding, obstacle = await self._act(is_edited=acted_on != memory.generation)
            await self._report(outstanding, obstacle, acted_on)
        finally:
            await self._events.send(self._api, self._now)

    async def _act(self, *, is_edited: bool) -> tuple[Outstanding, Verdict | None]:
        """Returns what is left to do, and what stands in the way, if anything does."""
        cluster = self._review.cluster
        if cluster and not self._is_paused:
            return await self._advance(cluster)
        self._memory.demand.stop()
        if not cluster:
            return Outstanding(), INVALID
        outstanding = self._held_back(cluster)
        return outstanding, PAUSED if outstanding.changes or is_edited else None

    async def _advance(self, cluster: EPDCluster) -> tuple[Outstanding, Verdict | None]:
        memory, children, spec = self._memory, self._children, cluster.spec
        try:
            target = self._target(cluster, await self._keep_keys(cluster))
            await self._keep_commits(cluster)
            reading = self._demand(spec)
            await memory.sleep.tend(spec, children, reading, memory.keys.of)
            self._demand(spec)  # a drain may just have begun
            scaled = await memory.autoscaler.replicas(spec, self._workloads(), reading, children, self._events)
            outstanding = await Rollout(
                target=target,
                children=children,
                events=self._events,
                look=self._workloads,
                reported=reported_pods(self._live),
                remembered=memory.records,
                scaled=scaled,
                now=self._now,
            ).advance()
            if spec.state == "Running" and not outstanding.changes:
                await self._strays().replace_one(self._api, self._workloads().values(), self._events)
        except Obstacle as obstacle:
            return Outstanding(), obstacle.verdict
        except Refused as refusal:
            if not refusal.is_lasting:
                raise
            return Outstanding(), Verdict(False, "ChildRefused", str(refusal))
        return outstanding, None

    async def _keep_keys(self, cluster: EPDCluster) -> str:
        """Returns the id of the one that the spec asks for."""
        keys, workloads = self._memory.keys, self._workloads().values()
        key_id = await keys.current(cluster, self._live)
        if await keys.ensure_api_key(cluster, self._live) and workloads:
            message = f"clients need the new key in the Secret {Names.of(cluster).api_key_secret}"
            self._events.add("NewApiKey", message, is_bad=True)
        # An old ReplicaSet can still make a pod with a key that none has now.
        if not any(each.is_replacing_pods for each in workloads):
            records = [*self._memory.records.values(), *(each.record for each in workloads if each.record)]
            keys.forget_all_but({key_id, *(each.key_id for each in records), *map(key_id_of, self._children.pods)})
        await keys.store(self._live)
        return key_id

    async def _keep_commits(self, cluster: EPDCluster) -> None:
        workloads, records = self._workloads().values(), self._memory.records.values()
        self._commits = await keep_commits(
            cluster, self._children, workloads, records, reported=self._commits, loaded=self._loaded
        )

    def _strays(self) -> Strays:
        return Strays(self._children.pods, self._commits, self._loaded)

    def _demand(self, spec: Spec) -> Reading:
        memory = self._memory
        if memory.sleep.is_draining or (
            spec.state == "Running" and any(each.autoscaling for each in spec.pools.values())
        ):
            alive = [pod for pod in self._children.pods if not is_ending(pod) or is_draining(pod, self._now)]
            return memory.demand.follow(routers_among(alive, memory.keys.of))
        memory.demand.stop()
        return Reading()

    def _held_back(self, cluster: EPDCluster) -> Outstanding:
        """By a pause. The router is the first to get each key."""
        workloads = self._workloads()
        record = workloads["router"].record if "router" in workloads else None
        return Outstanding(self._target(cluster, record.key_id if record else "").changes(workloads))

    def _target(self, cluster: EPDCluster, key_id: str) -> Target:
        memory, installation = self._memory, self._installation
        if memory.target is None or memory.target.key_id != key_id:
            memory.target = Target(self._live, cluster, key_id, installation.runtime_image, installation.namespace)
        return memory.target

    def _workloads(self) -> dict[str, Workload]:
        found, reported = self._children.by_role(WORKLOAD_KINDS), reported_pods(self._live)
        room_is_coming = time.monotonic() < self._memory.saw_a_pod_end + _SCHEDULER_BACKOFF
        spec = self._review.cluster.spec if self._review.cluster else None
        workloads = {
            role: Workload(
                live=found[role],
                pods=[pod for pod in self._children.pods if role_of(pod) in (role, follower_role(role))],
                reported=reported.get(role),
                room_is_coming=room_is_coming,
                fewest=_fewest(spec, role) if spec else None,
                min_ready=min_ready_of(spec, role) if spec else 0,
                now=self._now,
            )
            for role in EVERY_ROLE
            if role in found
        }
        changes = self._memory.target.changes(workloads) if self._memory.target else {}
        waiting = {role for role, change in changes.items() if change != "add" and role != "router"}
        return {role: replace(each, is_awaited=True) if waiting - {role} else each for role, each in workloads.items()}

    async def _report(self, outstanding: Outstanding, obstacle: Verdict | None, acted_on: int) -> None:
        memory, live, pods, workloads = self._memory, self._live, self._children.pods, self._workloads()
        state = live["spec"].get("state") or "Running"
        if state == "Suspended":
            outstanding = replace(outstanding, state=suspension(pods), faults=memory.demand.faults(pods))
        else:
            faults = [*memory.sleep.faults(pods), *memory.demand.faults(pods), *self._strays().faults()]
            outstanding = replace(outstanding, state=memory.sleep.verdict(state, pods), faults=faults)
        transfers = memory.transfers.verdict(workloads.keys() - {"router"}, pods, memory.keys.of)
        verdicts = conditions(self._review, workloads, outstanding, obstacle, transfers, paused=self._is_paused)
        status = build_status(
            live,
            verdicts,
            workloads,
            self._now,
            acted_on=acted_on,
            waiting=outstanding.changes,
            commits=self._commits,
            default_image=self._installation.runtime_image,
        )
        earlier = live.get("status", UNSEEN)
        if differs(status, earlier):
            await self._api.apply({**reference_to(live), "status": status}, subresource="/status")
            self._events.add_changes(earlier.get("conditions", []), status["conditions"])


def _with_what_is_missing(review: Review, mirror: Mirror) -> Review:
    """Of the Kubernetes cluster, which no check of the resource alone can know."""
    pools = review.cluster.spec.pools if review.cluster and GROUPS in mirror.unknown_kinds else {}
    errors = [
        Problem(f"spec.{role}.parallelism.nodes", _NO_GROUPS) for role in pools if pools[role].parallelism.nodes > 1
    ]
    return Review(None, errors, review.warnings) if errors else review


def _fewest(spec: Spec, role: str) -> int | None:
    if spec.state == "Suspended":
        return 0
    return next(
        (pool.autoscaling.min_replicas for name, pool in spec.pools.items() if name == role and pool.autoscaling), None
    )
