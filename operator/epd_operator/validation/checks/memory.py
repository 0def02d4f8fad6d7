"""An engine pod's memory limit must hold all that the resource lets it keep in host memory."""

import math
import re
from collections.abc import Iterator

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.api.units import format_size, parse_quantity
from epd_operator.plan.pod_layout import PATHS
from epd_operator.plan.pod_outline import mounted_volumes
from epd_operator.plan.pod_resources import amounts, host_buffers
from epd_operator.plan.topology import kv_offload
from epd_operator.plan.user_pods import templates, variables
from epd_operator.plan.vllm_parser import flags_of, read_flags

_GIB = 1 << 30
_PROCESSOR_CACHE_GIB = 4  # vLLM's default
_NUMBER = r"\d{1,19}(\.\d{1,9})?"


def _volumes_in_memory(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    """Their files are charged to the container that writes them."""
    for path, volume in {
        volume.get("name"): (path, volume) for path, volume in mounted_volumes(spec, role).items()
    }.values():
        if (folder := volume.get("emptyDir", {})).get("medium") == "Memory":
            yield path, math.ceil(parse_quantity(folder.get("sizeLimit", 0)))


def _taken_by_vllm(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    values = {flag.name: "".join(flag.values) for flag in read_flags(spec.args_of(role))}
    ranks = spec.pools[role].parallelism.ranks_in_a_pod
    if re.fullmatch(_NUMBER, weights := values.get("--cpu-offload-gb", "")):
        yield "--cpu-offload-gb", ranks * math.ceil(float(weights) * _GIB)
    if spec.engine.accelerator != "cpu" or role == "encoder":
        return
    space = variables(spec, role).get("VLLM_CPU_KVCACHE_SPACE")
    if space and re.fullmatch(r"\d{1,9}", space.value):
        yield "VLLM_CPU_KVCACHE_SPACE", ranks * int(space.value) * _GIB
    elif size := re.fullmatch(
        rf"(?P<number>{_NUMBER})(?P<unit>[kmgtKMGT]?)", values.get("--kv-cache-memory-bytes", "")
    ):
        base = 1024 if size["unit"].isupper() else 1000
        unit = base ** ("kmgt".index(size["unit"].lower()) + 1) if size["unit"] else 1
        yield "--kv-cache-memory-bytes", ranks * math.ceil(float(size["number"]) * unit)


def buffers_fit_the_limit(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        volumes = dict(_volumes_in_memory(spec, role))
        if (offload := kv_offload(spec, role)) and volumes.get(PATHS["shm"], 0) > offload.memory:
            volumes[PATHS["shm"]] -= offload.memory
            volumes["spec.kvCache.offload.memory"] = offload.memory
        parts = [*host_buffers(spec, role).items(), *_taken_by_vllm(spec, role), *volumes.items()]
        total = sum(size for _, size in parts)
        of_the_pod = [template["spec"]["resources"]["limits"]["memory"] for template in templates(spec, role)]
        limits = [amounts(spec, role, "vllm").get(("limits", "memory"))]
        limits += [limit for limit in of_the_pod if limit.value is not None][-1:]
        for limit in limits:
            # Kubernetes reads a limit of 0 as none.
            if limit and 0 < parse_quantity(limit.value or 0) <= total:
                terms = " + ".join(f"{format_size(size)} for {name}" for name, size in parts if size)
                yield FieldError(
                    limit.path,
                    f"is {limit.value}, but each {role} pod can hold {terms} = {format_size(total)}, besides vLLM "
                    "itself; raise the limit or lower those",
                )


def shared_memory_is_memory(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        volume = mounted_volumes(spec, role).get(PATHS["shm"], {})
        if "emptyDir" in volume and not volume["emptyDir"].get("medium"):
            given = (each for template in templates(spec, role) for each in template["spec"]["volumes"].items())
            for place in [each for each in given if each["name"].value == volume["name"]][-1:]:
                yield warning(
                    place["emptyDir"].path, "puts /dev/shm on the node's disk, which is slow; add medium: Memory"
                )


def the_processor_cache_fits_shared_memory(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flags, room = flags_of(spec, role), dict(_volumes_in_memory(spec, role)).get(PATHS["shm"])
        kind, size = flags.last("--mm-processor-cache-type"), flags.last("--mm-processor-cache-gb")
        gib = (size.number or 0) if size else _PROCESSOR_CACHE_GIB
        if kind and kind.value == "shm" and room and gib * _GIB >= room:
            yield FieldError(
                kind.path,
                f"keeps up to {gib:g}Gi in /dev/shm, where {role} pods have {format_size(room)} in all; lower "
                "--mm-processor-cache-gb, or raise the sizeLimit of the volume shm in the podTemplate",
            )


CHECKS = (buffers_fit_the_limit, shared_memory_is_memory, the_processor_cache_fits_shared_memory)
