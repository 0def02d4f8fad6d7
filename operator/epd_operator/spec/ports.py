"""Every port that an engine pod listens on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from epd_connector.ports import RankPorts, encoder_ports, prefill_ports
from epd_operator.spec.cluster import Spec
from epd_operator.spec.engines import Role
from epd_operator.spec.links import moves_kv_cache, receives_embeddings

HTTP_PORT = 8000
"""Of engines, the router and the Service alike."""

DP_RPC_PORT = 29550


@dataclass(frozen=True)
class PlannedPort:
    name: str
    """Unique in the pod, and short enough to name a container port."""

    port: int

    field: str | None = None
    """The field that moves this port, unless it is fixed."""

    dp_rank: int | None = None
    tp_rank: int | None = None


def plan_ports(spec: Spec, role: Role) -> list[PlannedPort]:
    sizes = spec.pools[role].parallelism
    plan = [PlannedPort("http", HTTP_PORT)]
    if sizes.data > 1:
        plan.append(PlannedPort("dp-rpc", DP_RPC_PORT))
    return [*plan, *_encoder_cache_ports(spec, role), *_kv_cache_ports(spec, role)]


def _encoder_cache_ports(spec: Spec, role: Role) -> Iterator[PlannedPort]:
    cache, sizes, field = spec.encoder_cache, spec.pools[role].parallelism, "spec.encoderCache.port"
    if cache.connector == "bundled" and role == "encoder":
        yield from _of_ranks("ec", field, encoder_ports(cache.port, dp_size=sizes.data))
    if cache.connector == "mooncake" and receives_embeddings(spec, role):
        for dp, tp in product(range(sizes.data), range(sizes.tensor)):
            yield PlannedPort(f"ec-ctl-{dp}-{tp}", cache.port + dp * sizes.tensor + tp, field, dp, tp)


def _kv_cache_ports(spec: Spec, role: Role) -> Iterator[PlannedPort]:
    cache, sizes, field = spec.kv_cache, spec.pools[role].parallelism, "spec.kvCache.port"
    if cache.connector == "bundled" and role == "prefill":
        yield from _of_ranks("kv", field, prefill_ports(cache.port, dp_size=sizes.data, tp_size=sizes.tensor))
    if cache.connector == "nixl" and moves_kv_cache(spec, role):
        # Nobody dials decode, but its scheduler binds the port all the same.
        for dp in range(sizes.data):
            yield PlannedPort(f"kv-nixl-{dp}", cache.port + dp, field, dp)


def _of_ranks(cache: str, field: str, ranks: Iterable[RankPorts]) -> Iterator[PlannedPort]:
    for rank in ranks:
        for use, port in ("ctl", rank.control), ("data", rank.data):
            yield PlannedPort(f"{cache}-{use}-{rank.dp_rank}-{rank.tp_rank}", port, field, rank.dp_rank, rank.tp_rank)
