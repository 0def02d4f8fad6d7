"""Rules about an engine whose ranks are in several pods."""

from collections.abc import Iterator

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.api.engines import Parallelism
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.topology import kv_offload, receives_embeddings, uses_mooncake
from epd_operator.plan.vllm_parser import flags_of


def _spanning(spec: Spec) -> Iterator[tuple[Role, Parallelism, str]]:
    for role, pool in spec.pools.items():
        if pool.parallelism.nodes > 1:
            yield role, pool.parallelism, f"spec.{role}.parallelism.nodes"


def ranks_divide_among_the_nodes(spec: Spec) -> Iterator[FieldError]:
    for role, sizes, path in _spanning(spec):
        if sizes.ranks % sizes.nodes:
            yield FieldError(path, f"must divide the engine's ranks: tensor * data * pipeline is {sizes.ranks}")
        elif sizes.data % sizes.nodes and sizes.nodes % sizes.data:
            yield FieldError(
                path,
                f"must divide data ({sizes.data}) or be a multiple of it, because vLLM gives a pod either whole "
                "copies of the model or a part of one",
            )
        elif 1 < sizes.data < sizes.nodes and not flags_of(spec, role).on("--enable-expert-parallel"):
            yield warning(
                path,
                "spreads each of several copies over pods, which starts only with a mixture-of-experts model; "
                "for another, set data to 1 and add replicas",
            )


def memory_is_shared_within_a_pod(spec: Spec) -> Iterator[FieldError]:
    for role, _, path in _spanning(spec):
        if kv_offload(spec, role):
            yield FieldError(
                "spec.kvCache.offload",
                f"passes pages through one pod's shared memory, so it needs {path} to be 1; remove one of them",
            )
        if (flag := flags_of(spec, role).last("--mm-processor-cache-type")) and flag.value == "shm":
            yield FieldError(flag.path, f"shm does not reach the other pods of {path}; remove the flag")


def mooncake_finds_its_ranks_on_the_leader(spec: Spec) -> Iterator[FieldError]:
    """Only the first pipeline stage receives embeddings."""
    for role, sizes, path in _spanning(spec):
        is_on_the_leader = sizes.data == 1 and sizes.tensor <= sizes.ranks_in_a_pod
        if uses_mooncake(spec) and receives_embeddings(spec, role) and not is_on_the_leader:
            yield FieldError(
                path,
                "puts ranks that need embeddings on other pods, and Mooncake pushes to one address only; "
                "set spec.encoderCache.connector to bundled",
            )


CHECKS = (
    ranks_divide_among_the_nodes,
    memory_is_shared_within_a_pod,
    mooncake_finds_its_ranks_on_the_leader,
)
