"""This module renders each role's pod for the checks, so that they judge the pod that would really run."""

import posixpath

from epd_connector.contracts.labels import ENGINE_CONTAINER
from epd_operator.api.cluster import EPDCluster
from epd_operator.api.pod_merge import Template
from epd_operator.plan.pod_layout import PodRole, container_in, pod_roles
from epd_operator.render.children import render_role
from epd_operator.render.workload_kinds import first_pod, template_of, workload_in

Pods = dict[PodRole, Template]
"""The spec of each role's pod, with the user's templates merged in."""


def render_pods(cluster: EPDCluster) -> Pods:
    """Return each role's pod, or that of its leader. No check reads the runtime image or the key's id."""
    workloads = {role: workload_in(render_role(cluster, role, "runtime", None)) for role in pod_roles(cluster.spec)}
    return {role: first_pod(template_of(workload))["spec"] for role, workload in workloads.items()}


def mounted_volumes(pod: Template) -> dict[str, Template]:
    """Return the volumes of an engine's container by their paths."""
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    mounts = container_in(pod, ENGINE_CONTAINER).get("volumeMounts", [])
    return {posixpath.normpath(mount["mountPath"]): volumes.get(mount["name"], {}) for mount in mounts}
