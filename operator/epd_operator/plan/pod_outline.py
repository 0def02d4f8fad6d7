"""The pod as it will be once the user's templates are merged in, for the checks, which cannot render it."""

import posixpath

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.api.pod_merge import Template, merge
from epd_operator.plan.pod_layout import (
    USER,
    PodRole,
    container_in,
    main_container,
    mounts,
    router_storage,
    volumes,
)
from epd_operator.plan.pod_resources import resources


def outline(spec: Spec, role: PodRole) -> Template:
    """The pod's spec with the user's templates applied, less what no check reads, such as commands and probes."""
    locked = {"securityContext": {"allowPrivilegeEscalation": False}}
    main: Template = {"name": main_container(role), "resources": resources(spec, role), **locked}
    pod: Template = {"securityContext": {"runAsNonRoot": True, "runAsUser": USER}, "containers": [main]}
    if role != "router":
        main["volumeMounts"] = mounts(spec, role)
        pod |= {"initContainers": [{"name": "connector", **locked}], "volumes": volumes(spec, role)}
    elif (storage := router_storage(spec))["volumes"]:
        main["volumeMounts"], pod["volumes"] = storage["mounts"], storage["volumes"]
    merged: Template = merge({"spec": pod}, *spec.pod_templates_of(role).values()).get("spec", {})
    return merged


def mounted_volumes(spec: Spec, role: Role) -> dict[str, Template]:
    """The engine's volumes by their paths."""
    pod = outline(spec, role)
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    mounts = container_in(pod, "vllm").get("volumeMounts", [])
    return {posixpath.normpath(mount["mountPath"]): volumes.get(mount["name"], {}) for mount in mounts}
