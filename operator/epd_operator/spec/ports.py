"""Every port that an engine pod listens on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from epd_connector.ports import RankPorts, encoder_ports, prefill_ports
from epd_operator.spec.cluster import Spec
from epd_operator.spec.engines import Role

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
    if role == "encoder":
        plan += _of_ranks("ec", "spec.encoderCache.port", encoder_ports(spec.encoder_cache.port, dp_size=sizes.data))
    if role == "prefill":
        ranks = prefill_ports(spec.kv_cache.port, dp_size=sizes.data, tp_size=sizes.tensor)
        plan += _of_ranks("kv", "spec.kvCache.port", ranks)
    return plan


def _of_ranks(cache: str, field: str, ranks: Iterable[RankPorts]) -> Iterator[PlannedPort]:
    for rank in ranks:
        for use, port in ("ctl", rank.control), ("data", rank.data):
            yield PlannedPort(f"{cache}-{use}-{rank.dp_rank}-{rank.tp_rank}", port, field, rank.dp_rank, rank.tp_rank)
