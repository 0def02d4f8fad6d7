"""The parts of a pod that rendering and checking must agree on: its user, its volumes and its resources."""

import posixpath
from collections.abc import Iterator
from typing import Literal

from epd_operator.spec.fields.cluster import Spec
from epd_operator.spec.fields.containers import Resources
from epd_operator.spec.fields.engines import ROLES, Role
from epd_operator.spec.fields.pod_merge import Template, merge
from epd_operator.spec.fields.storage import ModelVolume, SharedStorage, Tier
from epd_operator.spec.fields.units import format_size, parse_quantity
from epd_operator.spec.plan.disks import Disk, disks_of, kv_offload
from epd_operator.spec.plan.place import Place

PodRole = Role | Literal["router"]
EVERY_ROLE: tuple[PodRole, ...] = (*ROLES, "router")
Side = Literal["requests", "limits"]
SIDES: tuple[Side, ...] = ("requests", "limits")

PATHS = {"connector": "/epd/connector", "home": "/epd/home", "tmp": "/tmp", "shm": "/dev/shm", "models": "/models"}
"""Where the engine sees each volume."""

TRACES_FOLDER = f"{PATHS['home']}/traces"
API_KEYS_FOLDER, API_KEYS_FILE = "/epd/api-keys", "keys"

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
    return list({volume["name"]: volume for volume, _ in _placed_volumes(spec, role)}.values())


def mounts(spec: Spec, role: Role) -> list[Template]:
    return [{"name": volume["name"], **mount} for volume, mount in _placed_volumes(spec, role)]


def _placed_volumes(spec: Spec, role: Role) -> Iterator[tuple[Template, Template]]:
    offload = kv_offload(spec, role)
    shm = _SHM_PER_RANK * spec.pools[role].parallelism.ranks_in_a_pod + (offload.memory if offload else 0)
    yield {"name": "connector", "emptyDir": {}}, {"mountPath": PATHS["connector"], "readOnly": True}
    for name in "home", "tmp":
        yield {"name": name, "emptyDir": {}}, {"mountPath": PATHS[name]}
    yield {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": format_size(shm)}}, {"mountPath": PATHS["shm"]}
    # The kubelet can wait for ever on a pod that has one claim as two volumes.
    claims: dict[str, Template] = {}

    def named(name: str, source: ModelVolume | SharedStorage | Tier) -> Template:
        if claim := source.claim_name:
            return claims.setdefault(claim, {"name": name, "persistentVolumeClaim": {"claimName": claim}})
        return {"name": name, "hostPath": {"path": source.host_path, "type": "Directory"}}

    if spec.model.volume:
        yield named("models", spec.model.volume), {"mountPath": PATHS["models"]}
    for disk in disks_of(spec, role):
        yield _scratch(disk) if disk.scratch_size else named(disk.name, disk.source), {"mountPath": disk.mount}
    for name, path in spec.engine.profile.scratch.items():
        yield {"name": name, "emptyDir": {}}, {"mountPath": path}
    for part in spec.engine.profile.driver_mounts:
        volume = {"name": part.name, "hostPath": {"path": part.path, "type": part.type}}
        yield volume, {"mountPath": part.path, "readOnly": True}


def _scratch(disk: Disk) -> Template:
    return {"name": disk.name, "emptyDir": {"sizeLimit": format_size(disk.scratch_size)}}


def router_storage(spec: Spec) -> dict[str, list[Template]]:
    """A whole volume, because the kubelet does not update a variable or a subPath."""
    if not (ref := spec.router.api_key_secret_ref):
        return {"volumes": [], "mounts": []}
    secret = {"secretName": ref.name, "items": [{"key": ref.key, "path": API_KEYS_FILE}]}
    return {
        "volumes": [{"name": "api-keys", "secret": secret}],
        "mounts": [{"name": "api-keys", "mountPath": API_KEYS_FOLDER, "readOnly": True}],
    }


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
    """The main container's, before any template."""
    own: Template = own_resources(spec, role).value
    return own if role == "router" else _with_scratch_space(spec, role, _with_devices(spec, role, own))


def _with_scratch_space(spec: Spec, role: Role, own: Template) -> Template:
    """The scheduler does not look at an emptyDir's size."""
    size = sum(disk.scratch_size for disk in disks_of(spec, role))
    if not size or any(name == "ephemeral-storage" for _, name in amounts(spec, role, "vllm")):
        return own
    return merge(own, {"requests": {"ephemeral-storage": format_size(size)}})


def _with_devices(spec: Spec, role: Role, own: Template) -> Template:
    """A device for each rank, under the name that the user chose if any."""
    profile = spec.engine.profile
    if not profile.resource:
        return own
    given = {name: amount.value for (_, name), amount in amounts(spec, role, "vllm").items() if profile.counts(name)}
    chosen = next((name for name, amount in given.items() if amount and parse_quantity(amount)), None)
    if not chosen and profile.resource in given:
        return own
    return merge(own, {"limits": {chosen or profile.resource: str(spec.pools[role].parallelism.ranks_in_a_pod)}})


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


def outlined_container(pod: Template, name: str) -> Template:
    everyone = [*pod.get("containers", []), *pod.get("initContainers", [])]
    return next((each for each in everyone if each["name"] == name), {})


def mounted_volumes(spec: Spec, role: Role) -> dict[str, Template]:
    """The engine's volumes by their paths."""
    pod = outline(spec, role)
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    mounts = outlined_container(pod, "vllm").get("volumeMounts", [])
    return {posixpath.normpath(mount["mountPath"]): volumes.get(mount["name"], {}) for mount in mounts}
