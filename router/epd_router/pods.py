"""Which engines can take requests, read from Kubernetes' JSON for pods."""

import logging
import re
from functools import partial
from typing import get_args

import msgspec
from msgspec import Struct, field

from epd_connector.handoff import Peer
from epd_connector.ports import encoder_rank_ports
from epd_router.settings import Config, Role

CLUSTER_LABEL = "epd.dev/cluster"
ROLE_LABEL = "epd.dev/role"
FINGERPRINT_LABEL = "epd.dev/fingerprint"
DATA_RANKS_ANNOTATION = "epd.dev/data-ranks"
_MOST_RANKS = 256
_ENGINE_CONTAINER = "vllm"
_CACHE_PORT = re.compile(r"ec-ctl-(\d+)-\d+")
"""By DP rank and TP rank. The bundled encoder connector listens on encoders, and Mooncake on consumers."""

log = logging.getLogger(__name__)


class Engine(Struct, frozen=True, cache_hash=True):
    """One data rank of a pod."""

    name: str
    role: Role
    fingerprint: str
    host: str
    port: int
    rank: int | None = None
    """None if the pod has no others, and need not be told."""
    inbox: tuple[str, ...] = ()
    """Where Mooncake's encoders push to it: an address for each TP rank, in order."""
    peer: Peer | None = None
    """Where a bundled encoder serves its outputs."""

    @property
    def authority(self) -> str:
        return _authority(self.host, self.port)


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Metadata(Struct, rename="camel"):
    name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    resource_version: str = ""
    deletion_timestamp: str | None = None


class Condition(Struct):
    type: str
    status: str


class Status(Struct):
    address: str = field(default="", name="podIP")
    conditions: list[Condition] = []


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


class PodList(Struct):
    items: list[Pod] | None
    metadata: Metadata = field(default_factory=Metadata)


class Roster:
    """The engines that are ready, not terminating and not left out."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._pods: dict[str, list[Engine]] = {}
        self._usable: list[Engine] = []
        self.left_out: set[str] = set()
        self.listed = False
        self.encoder_changes = 0

    def engines(self) -> list[Engine]:
        return self._usable

    def is_listed(self, name: str) -> bool:
        return name in self._pods

    def leave_out(self, name: str) -> None:
        self.left_out.add(name)
        self._set(self._pods)

    def take_back(self, name: str) -> None:
        self.left_out.discard(name)
        self._set(self._pods)

    def replace(self, pod_list: bytes) -> str:
        """Take a whole PodList, and return its resource version."""
        pods = msgspec.json.decode(pod_list, type=PodList)
        self._set({pod.metadata.name: engines for pod in pods.items or () if (engines := self._engines_of(pod))})
        self.listed = True
        return pods.metadata.resource_version

    def update(self, pod: Pod) -> None:
        if engines := self._engines_of(pod):
            self._set({**self._pods, pod.metadata.name: engines})
        else:
            self.remove(pod)

    def remove(self, pod: Pod) -> None:
        self._set({name: engines for name, engines in self._pods.items() if name != pod.metadata.name})

    def _set(self, pods: dict[str, list[Engine]]) -> None:
        for name, (engine, *_) in self._pods.items():
            if pods.get(name) != self._pods[name]:
                log.info("%s pod %s left", engine.role, name)
        for name, (engine, *_) in pods.items():
            if self._pods.get(name) != pods[name]:
                log.info("%s pod %s joined at %s", engine.role, name, engine.authority)
        usable = [engine for name, engines in pods.items() if name not in self.left_out for engine in engines]
        self.encoder_changes += any(engine.role == "encoder" for engine in set(usable) ^ set(self._usable))
        self._pods, self._usable = pods, usable

    def _engines_of(self, pod: Pod) -> list[Engine]:
        labels, address = pod.metadata.labels, pod.status.address
        role = labels.get(ROLE_LABEL)
        if labels.get(CLUSTER_LABEL) != self._config.cluster or role not in get_args(Role):
            return []
        if not address or pod.metadata.deletion_timestamp or Condition("Ready", "True") not in pod.status.conditions:
            return []
        fingerprint, port = labels.get(FINGERPRINT_LABEL, ""), self._config.engine_port
        engine = partial(Engine, pod.metadata.name, msgspec.convert(role, Role), fingerprint, address, port)
        ports = _cache_ports(pod.spec)
        if role == "encoder":
            served = (encoder_rank_ports(of_rank[0], dp_rank=0) for of_rank in ports.values())
            return [engine(peer=next((Peer(address, each.control, each.data) for each in served), None))]
        if ports:
            return [engine(rank, tuple(f"tcp://{_authority(address, one)}" for one in ports[rank])) for rank in ports]
        ranks = pod.metadata.annotations.get(DATA_RANKS_ANNOTATION, "")
        count = int(ranks) if ranks.isdecimal() and len(ranks) < 4 else 1
        return [engine(rank) for rank in range(count)] if 1 < count <= _MOST_RANKS else [engine()]


def _cache_ports(spec: PodSpec) -> dict[int, list[int]]:
    """From the pod and not from our settings, because a pool's pods differ while its parallelism or port changes."""
    ports = [port for container in spec.containers if container.name == _ENGINE_CONTAINER for port in container.ports]
    by_rank: dict[int, list[int]] = {}
    for port in sorted(ports, key=lambda one: one.container_port):
        if match := _CACHE_PORT.fullmatch(port.name):
            by_rank.setdefault(int(match[1]), []).append(port.container_port)
    return by_rank
