"""This module takes a cluster's children one step towards the desired state.

It applies all children but the workloads, restores any workload that was deleted, and runs the download. The planner,
or during an upgrade `upgrade.py`, then says which roles take the latest template. The others are applied with the
revision that they have, so they are still scaled and repaired. Last, what the spec has dropped is deleted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import cast

from epd_connector.contracts.labels import PROTOCOL, Role
from epd_operator.controller.apply.writer import Children
from epd_operator.controller.conditions import Blockers, Condition, Fault
from epd_operator.controller.observe.revision import PoolRevision, with_revision
from epd_operator.controller.observe.workloads import Workload, min_ready_of
from epd_operator.controller.recorder import EventRecorder
from epd_operator.controller.rollout import strategy
from epd_operator.controller.rollout.desired_state import DesiredState
from epd_operator.controller.rollout.download import reconcile_download
from epd_operator.controller.rollout.planner import Change, PoolState, is_making_room, next_steps
from epd_operator.controller.rollout.upgrade import UpgradeStep, plan_upgrade
from epd_operator.kube.objects import Address, address_of, is_terminating, role_of, sleep_level_of
from epd_operator.plan.pod_layout import EVERY_ROLE
from epd_operator.render import Names, Object
from epd_operator.render.names import follower_role
from epd_operator.render.network_policy import own_pods
from epd_operator.render.pool import rolling_update
from epd_operator.render.workload_kinds import WORKLOAD_KINDS, kind_for, most_down, template_of, with_rolling_update


@dataclass(frozen=True)
class Pending:
    """This is what the latest spec asks for and the workloads do not show yet."""

    changes: Mapping[str, Change] = field(default_factory=dict)
    download: Fault | None = None

    state: Condition | None = None
    """How far sleeping, waking or suspending has come."""

    faults: Sequence[Fault] = ()


@dataclass(frozen=True)
class Rollout:
    """This applies one step of a rollout."""

    desired: DesiredState
    children: Children
    events: EventRecorder
    workloads_now: Callable[[], dict[str, Workload]]
    reported: Mapping[str, Object]
    """What the status last said of each role."""

    revisions: dict[str, PoolRevision]
    """Each role's last revision. It outlives this object, and the role's workload."""

    scaled: Mapping[str, int]
    """The replicas of the pools that the operator scales."""

    now: datetime
    blockers: Blockers
    has_key: bool
    """Whether new pods would get the key that the spec asks for."""

    async def advance(self) -> Pending:
        desired, children, blockers = self.desired, self.children, self.blockers
        wanted = [address_of(each) for each in (*desired.others, *desired.workloads.values())]
        with blockers.caught():
            await children.read(address for address in wanted if address not in children.owned)
        if not (self._may_update or self.workloads_now() or self.revisions):
            return Pending()  # nothing runs yet, so no more names are claimed
        if desired.changes(workloads := self.workloads_now()):
            # Pods are not stopped on the word of a cache that may be behind.
            await children.read(address_of(each.live) for each in workloads.values())
        await self._apply_others()
        await self._restore_workloads()
        changes, download = desired.changes(workloads := self.workloads_now()), None
        with blockers.caught():
            download = await self._download(workloads)
        roles = [role for role in EVERY_ROLE if role in workloads or role in changes]
        states = [self._pool_state(role, changes.get(role), workloads.get(role)) for role in roles]
        sizes = {each.role: each.replicas for each in states if each.role in workloads}
        step = plan_upgrade(desired, workloads, sizes) or UpgradeStep(next_steps(states))
        going = set(step.roles & ({"router"} if download else set(EVERY_ROLE))) if self._may_update else set()

        for role in sorted(desired.workloads, key=lambda each: each != "router"):
            may_grow = role == "router" or not is_making_room(states)
            deploy = partial(self._deploy, role, workloads.get(role), may_grow=may_grow, is_split=role in step.split)
            if role in going:
                going.remove(role)
                with blockers.caught():
                    await deploy(is_its_turn=True)
                    going.add(role)
            if role not in going:  # also one whose new template was refused
                with blockers.caught():
                    await deploy(is_its_turn=False)
        waiting = {role: change for role, change in changes.items() if role not in going}
        if self._may_update:
            await self._prune({*wanted, *([address_of(desired.job)] if desired.job else [])}, waiting)
        if step.blocker:
            blockers.add(step.blocker)
        return Pending(waiting, download)

    @property
    def _may_update(self) -> bool:
        return self.has_key and not self.blockers.stop_updates

    async def _apply_others(self) -> None:
        changes = self.desired.changes(workloads := self.workloads_now())
        for child in self.desired.others:
            role = role_of(child)
            has_earlier_pods = role in workloads and (role in changes or workloads[role].has_earlier_pods)
            comes_back = role in self.revisions and role not in workloads
            with self.blockers.caught():
                await self.children.apply(self._with_earlier_ports(child) if has_earlier_pods or comes_back else child)

    async def _restore_workloads(self) -> None:
        """Remake deleted workloads as they were, as the latest spec may be bad, but never without their policies."""
        protections = [each for each in self.desired.others if each["kind"] in ("NetworkPolicy", "ServiceAccount")]
        unprotected = {role_of(each) for each in protections if address_of(each) not in self.children.owned}
        for role in self.revisions.keys() - self.desired.workloads.keys():
            del self.revisions[role]
        for role in self.revisions.keys() - self.workloads_now().keys():
            is_same_kind = kind_for(self.revisions[role].template) == self.desired.workloads[role]["kind"]
            if is_same_kind and not unprotected & {role, follower_role(role)}:
                with self.blockers.caught():
                    await self.children.apply(with_revision(self._wanted(role), self.revisions[role]))

    def _wanted(self, role: str) -> Object:
        wanted = self.desired.workloads[role]
        if role == "router":
            wanted = strategy.with_min_ready(wanted, min_ready_of(self.desired.cluster.spec, role))
        return strategy.with_replicas(wanted, self.scaled[role]) if role in self.scaled else wanted

    async def _download(self, workloads: Mapping[str, Workload]) -> Fault | None:
        desired = self.desired
        if not (desired.job and desired.weights):
            return None
        is_in_use = any(desired.has_weights_of(each.revision) for role, each in workloads.items() if role != "router")
        return await reconcile_download(self.children, desired.job, desired.weights, is_in_use=is_in_use, now=self.now)

    def _pool_state(self, role: str, change: Change | None, workload: Workload | None) -> PoolState:
        if workload is None:
            return PoolState(role, change, has_served="readyRevision" in self.reported.get(role, {}))
        wanted = self._wanted(role) if role in self.desired.workloads else None
        replicas = strategy.size_of(wanted, workload) if wanted else workload.replicas
        is_same_kind = wanted is not None and wanted["kind"] == workload.live["kind"]
        return PoolState(
            role,
            change,
            ready=workload.ready,
            replicas=replicas,
            is_proven=workload.is_proven,
            has_served=workload.ready_revision is not None,
            is_replacing_pods=workload.is_replacing_pods,
            keeps_a_pod=bool(wanted and is_same_kind and most_down(wanted) < min(replicas, workload.replicas)),
            growth=workload.growth_to(template_of(wanted)) if wanted and role != "router" else 0,
            is_starved=bool(workload.fault and workload.fault.wants_accelerators),
        )

    async def _deploy(
        self, role: str, workload: Workload | None, *, is_its_turn: bool, may_grow: bool, is_split: bool
    ) -> None:
        """Apply the role's workload, with the latest template if it is its turn."""
        revision, wanted, spec = workload.revision if workload else None, self._wanted(role), self.desired.cluster.spec
        if is_its_turn:
            last = max(revision.number if revision else 0, self.reported.get(role, {}).get("revision", 0))
            revision = self.desired.revision(role, last + 1, self.now, workload.proven_stamp if workload else None)
        if revision is None or kind_for(revision.template) != wanted["kind"]:
            return
        wanted = with_revision(wanted, revision)
        if spec.state == "Suspended":
            wanted = strategy.suspended(wanted, workload)
        elif workload:
            wanted = strategy.resumed(wanted, workload)
            wanted = strategy.with_safe_size(wanted, workload, is_its_turn=is_its_turn, may_grow=may_grow)
        if workload and role != "router":
            wanted = with_rolling_update(
                wanted, rolling_update(spec, cast(Role, role), strategy.size_of(wanted, workload))
            )
        if workload:
            wanted = strategy.held_back(wanted, workload, is_its_turn=is_its_turn)
            if is_split and (is_its_turn or workload.protocol == PROTOCOL):
                wanted = strategy.halved(wanted, workload, is_its_turn=is_its_turn)
        await self.children.apply(wanted)
        self.revisions[role] = revision
        if is_its_turn and workload:
            self.events.add("Updating", f"{role} takes revision {revision.number}")

    def _with_earlier_ports(self, child: Object) -> Object:
        """Return a NetworkPolicy that also admits the ports of pods that have not been replaced yet."""
        live = self.children.owned.get(address_of(child))
        if child["kind"] != "NetworkPolicy" or not live:
            return child
        rules, peers = child["spec"]["ingress"], own_pods(Names.of(self.desired.cluster))
        # The operator must still reach those that sleep, though the spec has no more sleep.
        sleepers = [pod for pod in self.children.pods if role_of(pod) == role_of(child) and sleep_level_of(pod)]
        keeps_all = sleepers and not self.desired.cluster.spec.engine.sleep.enabled
        found = [rule for rule in live["spec"].get("ingress", []) if keeps_all or rule.get("from") == peers]
        earlier = [rule for rule in found if rule not in rules]
        return child | {"spec": child["spec"] | {"ingress": [*rules, *earlier]}}

    async def _prune(self, wanted: set[Address], waiting: Mapping[str, Change]) -> None:
        """Delete the children that the spec has dropped, once no pod needs them."""
        inhabited = {role_of(pod) for pod in self.children.pods} - self.desired.workloads.keys()
        for address, live in sorted(self.children.owned.items()):
            role = role_of(live)
            is_needed = waiting.get(role) == "remove" or (live["kind"] == "NetworkPolicy" and role in inhabited)
            is_needed |= live["kind"] in WORKLOAD_KINDS and role in waiting  # to be replaced by the other kind
            is_needed |= live["kind"] == "ConfigMap"  # pods of an earlier spec read it too, so `keep_commits` decides
            if address not in wanted and not is_needed and not is_terminating(live):
                await self.children.delete(address)
                self.events.add("Pruned", f"{' '.join(address)} is no longer in the spec")
