"""This module works out what each container asks the scheduler for, and the host memory that connectors take."""

from collections.abc import Iterator
from typing import Literal

from epd_connector.contracts.labels import ENGINE_CONTAINER, Role
from epd_connector.contracts.ranks import BEYOND_THE_BUFFER, CHUNK_SIZE, MAX_STAGING_BUFFERS
from epd_operator.api.cluster import Spec
from epd_operator.api.containers import Resources
from epd_operator.api.pod_merge import Template, merge
from epd_operator.api.units import format_size, parse_quantity
from epd_operator.plan import topology
from epd_operator.plan.pod_layout import PodRole, main_container
from epd_operator.plan.user_pods import FieldValue, containers

Side = Literal["requests", "limits"]
_SIDES: tuple[Side, ...] = ("requests", "limits")
PROCESSOR_CACHE_GIB = 4  # vLLM's default
_ROUTER_RESOURCES = Resources(requests={"cpu": "100m", "memory": "256Mi"})


def own_resources(spec: Spec, role: PodRole) -> FieldValue:
    resources = (spec.router.resources or _ROUTER_RESOURCES) if role == "router" else spec.pools[role].resources
    return FieldValue(f"spec.{role}.resources", resources.model_dump(exclude_defaults=True))


def amounts(spec: Spec, role: PodRole, container: str) -> dict[tuple[Side, str], FieldValue]:
    """Return the last value that the user gives each of a container's resources. A value of None removes it."""
    sources = [own_resources(spec, role)] if container == main_container(role) else []
    sources += [each["resources"] for each in containers(spec, role, container)]
    return {(side, name): amount for source in sources for side in _SIDES for name, amount in source[side].fields()}


def resources(spec: Spec, role: PodRole) -> Template:
    own: Template = own_resources(spec, role).value
    return own if role == "router" else _with_scratch_space(spec, role, _with_devices(spec, role, own))


def _with_scratch_space(spec: Spec, role: Role, own: Template) -> Template:
    """Request storage for the emptyDir tiers, because the scheduler does not look at an emptyDir's size."""
    size = sum(disk.scratch_size for disk in topology.disks_of(spec, role))
    if not size or any(name == "ephemeral-storage" for _, name in amounts(spec, role, ENGINE_CONTAINER)):
        return own
    return merge(own, {"requests": {"ephemeral-storage": format_size(size)}})


def _with_devices(spec: Spec, role: Role, own: Template) -> Template:
    """Add a device for each rank, under the name that the user chose, if any."""
    profile = spec.engine.profile
    if not profile.resource:
        return own
    given = {
        name: amount.value
        for (_, name), amount in amounts(spec, role, ENGINE_CONTAINER).items()
        if profile.counts(name)
    }
    chosen = next((name for name, amount in given.items() if amount and parse_quantity(amount)), None)
    if not chosen and profile.resource in given:
        return own
    return merge(own, {"limits": {chosen or profile.resource: str(spec.pools[role].parallelism.ranks_in_a_pod)}})


def host_buffers(spec: Spec, role: Role) -> dict[str, int]:
    """Return the bytes of host memory that a pod's connectors can take, by the field that sets them or by their use."""
    return dict([*_encoder_cache(spec, role), *_reuse(spec, role), *_kv_cache(spec, role)])


def _encoder_cache(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    cache, sizes = spec.encoder_cache, spec.pools[role].parallelism
    # An encoder's first rank serves the output. Every rank of a consumer's first stage holds a copy.
    holders = 1 if role == "encoder" else min(sizes.tensor * sizes.data, sizes.ranks_in_a_pod)
    # A Mooncake encoder stages outputs on the device that made them, whatever the buffer device.
    device = spec.engine.profile.buffer_device if role == "encoder" else topology.mooncake_buffer_device(spec)
    if topology.moves_embeddings(spec, role) and (cache.connector == "bundled" or device == "cpu"):
        yield "spec.encoderCache.bufferSize", holders * cache.buffer_size
    if topology.moves_embeddings(spec, role) and cache.connector == "bundled":
        yield "the encoder connector's own use", holders * BEYOND_THE_BUFFER
    if topology.joins_mooncake_store(spec, role):
        yield "spec.encoderCache.crossEncoderCache.readBufferSize", cache.cross_encoder_cache.read_buffer_size
        if device == "cpu":
            yield "spec.encoderCache.crossEncoderCache.maxPendingSize", cache.cross_encoder_cache.max_pending_size


def _reuse(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    sharing, offload = spec.encoder_cache.cross_encoder_cache, topology.encoder_offload(spec, role)
    if role != "encoder" or spec.encoder_cache.connector != "bundled":
        return
    if topology.reuses_embeddings(spec):
        for_a_peer = bool(offload and sharing.enabled)
        yield "spec.encoderCache.crossEncoderCache.readBufferSize", (1 + for_a_peer) * sharing.read_buffer_size
    if writers := bool(offload) + bool(topology.shared_storage(spec)):
        yield "spec.encoderCache.crossEncoderCache.maxPendingSize", writers * sharing.max_pending_size


def _kv_cache(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    if topology.moves_kv_cache(spec, role) and spec.kv_cache.connector == "bundled":
        staging = min(spec.kv_cache.buffer_size, 2 * CHUNK_SIZE * MAX_STAGING_BUFFERS)
        yield "spec.kvCache.bufferSize", spec.pools[role].parallelism.ranks_in_a_pod * staging
