"""What each container asks the scheduler for: the user's amounts, and the devices and scratch space that it needs."""

from typing import Literal

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.api.containers import Resources
from epd_operator.api.pod_merge import Template, merge
from epd_operator.api.units import format_size, parse_quantity
from epd_operator.plan.disks import disks_of
from epd_operator.plan.place import Place
from epd_operator.plan.pod_layout import PodRole, main_container
from epd_operator.plan.user_pods import containers

Side = Literal["requests", "limits"]
_SIDES: tuple[Side, ...] = ("requests", "limits")
_ROUTER_RESOURCES = Resources(requests={"cpu": "100m", "memory": "256Mi"})


def own_resources(spec: Spec, role: PodRole) -> Place:
    """The role's `resources` field."""
    resources = (spec.router.resources or _ROUTER_RESOURCES) if role == "router" else spec.pools[role].resources
    return Place(f"spec.{role}.resources", resources.model_dump(exclude_defaults=True))


def amounts(spec: Spec, role: PodRole, container: str) -> dict[tuple[Side, str], Place]:
    """The user's last word on each of a container's resources. A value of None removes the resource."""
    sources = [own_resources(spec, role)] if container == main_container(role) else []
    sources += [each["resources"] for each in containers(spec, role, container)]
    return {(side, name): amount for source in sources for side in _SIDES for name, amount in source[side].fields()}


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
