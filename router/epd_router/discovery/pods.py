"""Reads Kubernetes' JSON for a pod as the engines that run in it."""

import re
from collections.abc import Collection
from functools import partial

import msgspec
from msgspec import Struct, field

from epd_connector.contracts.handoff import Peer
from epd_connector.contracts.labels import (
    CLUSTER_LABEL,
    DATA_RANKS_ANNOTATION,
    ENCODER_CONNECTOR_ANNOTATION,
    ENGINE_CONTAINER,
    FINGERPRINT_LABEL,
    MODEL_ANNOTATION,
    POOLS_ANNOTATION,
    ROLE_LABEL,
    ROLES,
    Role,
)
from epd_connector.contracts.ranks import encoder_rank_ports
from epd_connector.contracts.router_config import ROLE_OF, Config, Stage
from epd_router.engine_client.engine import Engine, host_and_port
from epd_router.engine_client.keyring import HeldKey

_MOST_RANKS = 256
_CACHE_PORT = re.compile(r"ec-ctl-(\d+)-\d+")
"""By DP rank and TP rank. The bundled encoder connector listens on encoders, and Mooncake on consumers."""


class Metadata(Struct, rename="camel"):
    name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    resource_version: str = ""
    deletion_timestamp: str | None = None


class Condition(Struct):
    type: str
    status: str


class ContainerStatus(Struct, rename="camel"):
    name: str = ""
    restart_count: int = 0


class Status(Struct):
    address: str = field(default="", name="podIP")
    conditions: list[Condition] = []
    containers: list[ContainerStatus] = field(default_factory=list, name="containerStatuses")


class Port(Struct, rename="camel"):
    container_port: int
    name: str = ""


class Container(Struct):
    name: str
    ports: list[Port] = []


class PodSpec(Struct):
    containers: list[Container] = []


class Pod(Struct):
    metadata: Metadata
    spec: PodSpec = field(default_factory=PodSpec)
    status: Status = field(default_factory=Status)

    def is_engine_of(self, cluster: str) -> bool:
        labels = self.metadata.labels
        return labels.get(CLUSTER_LABEL) == cluster and labels.get(ROLE_LABEL) in ROLES

    @property
    def can_serve(self) -> bool:
        is_ready = bool(self.status.address) and Condition("Ready", "True") in self.status.conditions
        return is_ready and not self.metadata.deletion_timestamp


class PodList(Struct):
    items: list[Pod] | None
    metadata: Metadata = field(default_factory=Metadata)


def engines_of(pod: Pod, key: HeldKey, config: Config) -> list[Engine]:
    """The router's settings speak only for a pod that does not, because routers roll before the pools."""
    labels, annotations, address = pod.metadata.labels, pod.metadata.annotations, pod.status.address
    role = msgspec.convert(labels[ROLE_LABEL], Role)
    pools = annotations[POOLS_ANNOTATION].split(",") if POOLS_ANNOTATION in annotations else config.roles
    engine = partial(
        Engine,
        pod.metadata.name,
        role,
        f"{labels.get(FINGERPRINT_LABEL, '')}/{key.id}",
        address,
        config.engine_port,
        key,
        _stages_of(pools),
        annotations.get(ENCODER_CONNECTOR_ANNOTATION, config.encoder_connector) == "mooncake",
        sum(one.restart_count for one in pod.status.containers if one.name == ENGINE_CONTAINER),
        annotations.get(MODEL_ANNOTATION),
    )
    ports = _cache_ports(pod.spec)
    if role == "encoder":
        served = (encoder_rank_ports(of_rank[0], dp_rank=0) for of_rank in ports.values())
        return [engine(peer=next((Peer(address, each.control, each.data) for each in served), None))]
    if ports:
        return [engine(rank, tuple(f"tcp://{host_and_port(address, one)}" for one in ports[rank])) for rank in ports]
    ranks = annotations.get(DATA_RANKS_ANNOTATION, "")
    count = int(ranks) if ranks.isdecimal() and len(ranks) < 4 else 1
    return [engine(rank) for rank in range(count)] if 1 < count <= _MOST_RANKS else [engine()]


def _stages_of(pools: Collection[str]) -> frozenset[Stage]:
    return frozenset(stage for stage, role in ROLE_OF.items() if role in pools or stage == "decode")


def _cache_ports(spec: PodSpec) -> dict[int, list[int]]:
    """From the pod and not from our settings, because a pool's pods differ while its parallelism or port changes."""
    ports = [port for container in spec.containers if container.name == ENGINE_CONTAINER for port in container.ports]
    by_rank: dict[int, list[int]] = {}
    for port in sorted(ports, key=lambda one: one.container_port):
        if match := _CACHE_PORT.fullmatch(port.name):
            by_rank.setdefault(int(match[1]), []).append(port.container_port)
    return by_rank
