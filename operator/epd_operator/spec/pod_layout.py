"""The parts of a pod that rendering and checking must agree on: its user, its volumes and its resources."""

import posixpath
from collections.abc import Iterator
from typing import Literal

from epd_operator.spec.cluster import Spec
from epd_operator.spec.containers import Resources
from epd_operator.spec.engines import Role
from epd_operator.spec.place import Place
from epd_operator.spec.pod_merge import Template, merge
from epd_operator.spec.units import format_size, parse_quantity

PodRole = Role | Literal["router"]
Side = Literal["requests", "limits"]
SIDES: tuple[Side, ...] = ("requests", "limits")

PATHS = {"connector": "/epd/connector", "home": "/epd/home", "tmp": "/tmp", "shm": "/dev/shm", "models": "/models"}
"""Where the engine sees each volume."""

USER = 2000
"""The user that vLLM's CUDA image has besides root."""

_SHM_PER_RANK = 1 << 30
_ROUTER_RESOURCES = Resources(requests={"cpu": "100m", "memory": "256Mi"})


def pod_roles(spec: Spec) -> list[PodRole]:
    return [*spec.pools, "router"]


def main_container(role: PodRole) -> str:
    return "router" if role == "router" else "vllm"


def templates(spec: Spec, role: PodRole) -> list[Place]:
    return [Place(path, template) for path, template in spec.pod_templates_of(role).items()]


def containers(spec: Spec, role: PodRole, name: str | None = None) -> Iterator[Place]:
    """Each mention of a container or init container in the user's templates, in the order that they apply."""
    for template in templates(spec, role):
        for field in "initContainers", "containers":
            yield from (each for each in template["spec"][field].items() if name in (None, each["name"].value))


def volumes(spec: Spec, role: Role) -> list[Template]:
    shm = {"medium": "Memory", "sizeLimit": format_size(_SHM_PER_RANK * spec.pools[role].parallelism.ranks)}
    found: list[Template] = [{"name": name, "emptyDir": {}} for name in ("connector", "home", "tmp")]
    found.append({"name": "shm", "emptyDir": shm})
    if (models := spec.model.volume) and models.claim_name:
        found.append({"name": "models", "persistentVolumeClaim": {"claimName": models.claim_name}})
    elif models:
        found.append({"name": "models", "hostPath": {"path": models.host_path, "type": "Directory"}})
    drivers = spec.engine.profile.driver_mounts
    return found + [{"name": part.name, "hostPath": {"path": part.path, "type": part.type}} for part in drivers]


def mounts(spec: Spec, role: Role) -> list[Template]:
    read_only = {"connector": PATHS["connector"]} | {part.name: part.path for part in spec.engine.profile.driver_mounts}
    return [
        {"name": name, "mountPath": (PATHS | read_only)[name], **({"readOnly": True} if name in read_only else {})}
        for name in (volume["name"] for volume in volumes(spec, role))
    ]


def variables(spec: Spec, role: Role) -> dict[str, Place]:
    """The value that the user last gives each of the engine's variables. It is empty if it comes from elsewhere."""
    found = {
        variable.name: Place(f"spec.{owner}.env[{index}].value", variable.value or "")
        for owner, env in (("engine", spec.engine.env), (role, spec.pools[role].env))
        for index, variable in enumerate(env)
    }
    for variable in (each for container in containers(spec, role, "vllm") for each in container["env"].items()):
        found[variable["name"].value] = Place(variable["value"].path, variable["value"].value or "")
    return found


def own_resources(spec: Spec, role: PodRole) -> Place:
    """The role's `resources` field."""
    resources = (spec.router.resources or _ROUTER_RESOURCES) if role == "router" else spec.pools[role].resources
    return Place(f"spec.{role}.resources", resources.model_dump(exclude_defaults=True))


def amounts(spec: Spec, role: PodRole, container: str) -> dict[tuple[Side, str], Place]:
    """The user's last word on each of a container's resources. A value of None removes the resource."""
    sources = [own_resources(spec, role)] if container == main_container(role) else []
    sources += [each["resources"] for each in containers(spec, role, container)]
    return {(side, name): amount for source in sources for side in SIDES for name, amount in source[side].fields()}


def resources(spec: Spec, role: PodRole) -> Template:
    """The main container's, before any template: a device for each rank, under the name that the user chose if any."""
    own: Template = own_resources(spec, role).value
    profile = spec.engine.profile
    if role == "router" or not profile.resource:
        return own
    given = {name: amount.value for (_, name), amount in amounts(spec, role, "vllm").items() if profile.counts(name)}
    chosen = next((name for name, amount in given.items() if amount and parse_quantity(amount)), None)
    if not chosen and profile.resource in given:
        return own
    return merge(own, {"limits": {chosen or profile.resource: str(spec.pools[role].parallelism.ranks)}})


def outline(spec: Spec, role: PodRole) -> Template:
    """The pod's spec with the user's templates applied, less what no check reads, such as commands and probes."""
    locked = {"securityContext": {"allowPrivilegeEscalation": False}}
    main: Template = {"name": main_container(role), "resources": resources(spec, role), **locked}
    pod: Template = {"securityContext": {"runAsNonRoot": True, "runAsUser": USER}, "containers": [main]}
    if role != "router":
        main["volumeMounts"] = mounts(spec, role)
        pod |= {"initContainers": [{"name": "connector", **locked}], "volumes": volumes(spec, role)}
    merged: Template = merge({"spec": pod}, *spec.pod_templates_of(role).values()).get("spec", {})
    return merged


def outlined_container(pod: Template, name: str) -> Template:
    everyone = [*pod.get("containers", []), *pod.get("initContainers", [])]
    return next((each for each in everyone if each["name"] == name), {})


def mounted_volumes(spec: Spec, role: Role) -> dict[str, Template]:
    """The engine's volumes by their paths."""
    pod = outline(spec, role)
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    mounts = outlined_container(pod, "vllm").get("volumeMounts", [])
    return {posixpath.normpath(mount["mountPath"]): volumes.get(mount["name"], {}) for mount in mounts}
