"""What one generation of a resource asks for, worked out once and kept between passes."""

from collections.abc import Mapping
from datetime import datetime
from typing import cast

from epd_connector.contracts.labels import FINGERPRINT_LABEL
from epd_operator.api.cluster import EPDCluster
from epd_operator.controller.observe.revision import PoolRevision, has_same_inputs
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.planner import Change
from epd_operator.kube.objects import role_of
from epd_operator.plan.pod_layout import PodRole
from epd_operator.render import Object, render
from epd_operator.render.commits import model_ref_of
from epd_operator.render.download import weights
from epd_operator.render.workload_kinds import WORKLOAD_KINDS, first_pod, template_of


class DesiredState:
    def __init__(
        self, live: Object, cluster: EPDCluster, key_id: str, default_image: str, operator_namespace: str | None
    ) -> None:
        self._live = {field: live[field] for field in ("apiVersion", "kind", "spec")}
        self._live["metadata"] = {field: live["metadata"][field] for field in ("name", "namespace", "uid")}
        self.cluster, self._default_image = cluster, default_image
        self._earlier: list[tuple[Object, EPDCluster | None]] = [(live["spec"], cluster)]
        self._met: dict[str, tuple[PoolRevision, bool]] = {}
        self.key_id, self.weights = key_id, weights(cluster.spec)
        objects = render(cluster, default_image, key_id, operator_namespace)
        self.workloads = {role_of(each): each for each in objects if each["kind"] in WORKLOAD_KINDS}
        self.job = next((each for each in objects if each["kind"] == "Job"), None)
        self.others = [each for each in objects if each["kind"] not in (*WORKLOAD_KINDS, "Job", "ConfigMap")]

    def record(self, role: str, revision: int, now: datetime) -> PoolRevision:
        template = template_of(self.workloads[role])
        return PoolRevision(
            revision, now.replace(microsecond=0), self._live["spec"], self._default_image, self.key_id, template
        )

    def changes(self, workloads: Mapping[str, Workload]) -> dict[str, Change]:
        changes: dict[str, Change] = {role: "remove" for role in workloads if role not in self.workloads}
        for role in self.workloads:
            if role not in workloads:
                changes[role] = "add"
            elif not self._is_met_by(role, workloads[role].record):
                changes[role] = "update"
        # Another release may work fingerprints out otherwise, or record no commit. Once one pool has this one's way,
        # the rest must follow.
        pools = {role: each.record for role, each in workloads.items() if role != "router" and role not in changes}
        wanted = _pairing(template_of(self.workloads["decode"]))
        behind = [role for role, record in pools.items() if record and _pairing(record.template) != wanted]
        if len(behind) < len(self.workloads.keys() - {"router"}):
            changes |= dict.fromkeys(behind, "update")
        return changes

    def _is_met_by(self, role: str, record: PoolRevision | None) -> bool:
        """Routers follow the operator's version. Engines restart only for what the user changed."""
        if record is None or record.key_id != self.key_id:
            return False
        if (is_same := bool(record.template == template_of(self.workloads[role]))) or role == "router":
            return is_same
        if role not in self._met or self._met[role][0] != record:
            self._met[role] = record, has_same_inputs(self._then(record), self.cluster, cast(PodRole, role), record)
        return self._met[role][1]

    def has_weights_of(self, record: PoolRevision | None) -> bool:
        then = self._then(record) if record else None
        return then is not None and weights(then.spec) == self.weights

    def _then(self, record: PoolRevision) -> EPDCluster | None:
        if not any(spec == record.spec for spec, _ in self._earlier):
            self._earlier = [*self._earlier[-len(self.workloads) :], (record.spec, record.cluster(self._live))]
        return next(cluster for spec, cluster in self._earlier if spec == record.spec)


def _pairing(template: Object) -> tuple[str | None, str | None]:
    """Returns what pools must have in common to work together."""
    pod = first_pod(template)
    return pod.get("metadata", {}).get("labels", {}).get(FINGERPRINT_LABEL), model_ref_of(pod)
