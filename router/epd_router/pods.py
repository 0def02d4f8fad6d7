"""Which engines can take requests, read from Kubernetes' JSON for pods."""

import logging
import re
from typing import NamedTuple, get_args

import msgspec
from msgspec import Struct, field

from epd_connector.handoff import Peer
from epd_connector.ports import encoder_rank_ports
from epd_router.settings import Config, Role

CLUSTER_LABEL = "epd.dev/cluster"
ROLE_LABEL = "epd.dev/role"
FINGERPRINT_LABEL = "epd.dev/fingerprint"
_ENGINE_CONTAINER = "vllm"
_CACHE_PORT = re.compile(r"ec-ctl-(\d+)-\d+")
"""By DP rank and TP rank. The bundled encoder connector listens on encoders, and Mooncake on consumers."""

log = logging.getLogger(__name__)


class Inbox(NamedTuple):
    """Where encoders push to one DP rank of an engine."""

    dp_rank: int
    addresses: tuple[str, ...]
    """One for each TP rank, in order."""


class Engine(NamedTuple):
    name: str
    role: Role
    fingerprint: str
    url: str
    inboxes: tuple[Inbox, ...] = ()
    peer: Peer | None = None
    """Where a bundled encoder serves its outputs."""


class Metadata(Struct, rename="camel"):
    name: str = ""
    labels: dict[str, str] = {}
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
    """The engines that are ready and not terminating."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._engines: dict[str, Engine] = {}
        self.listed = False

    def engines(self) -> list[Engine]:
        return list(self._engines.values())

    def replace(self, pod_list: bytes) -> str:
        """Take a whole PodList, and return its resource version."""
        pods = msgspec.json.decode(pod_list, type=PodList)
        self._set({engine.name: engine for pod in pods.items or () if (engine := self._engine_of(pod))})
        self.listed = True
        return pods.metadata.resource_version

    def update(self, pod: Pod) -> None:
        if engine := self._engine_of(pod):
            self._set({**self._engines, engine.name: engine})
        else:
            self.remove(pod)

    def remove(self, pod: Pod) -> None:
        self._set({name: engine for name, engine in self._engines.items() if name != pod.metadata.name})

    def _set(self, engines: dict[str, Engine]) -> None:
        before, after = set(self._engines.values()), set(engines.values())
        for engine in sorted(before - after):
            log.info("%s pod %s left", engine.role, engine.name)
        for engine in sorted(after - before):
            log.info("%s pod %s joined at %s", engine.role, engine.name, engine.url)
        self._engines = engines

    def _engine_of(self, pod: Pod) -> Engine | None:
        labels, address = pod.metadata.labels, pod.status.address
        role = labels.get(ROLE_LABEL)
        if labels.get(CLUSTER_LABEL) != self._config.cluster or role not in get_args(Role):
            return None
        if not address or pod.metadata.deletion_timestamp or Condition("Ready", "True") not in pod.status.conditions:
            return None
        host = f"[{address}]" if ":" in address else address
        url = f"http://{host}:{self._config.engine_port}"
        engine = Engine(pod.metadata.name, msgspec.convert(role, Role), labels.get(FINGERPRINT_LABEL, ""), url)
        ranks = _cache_ports(pod.spec).items()
        if role != "encoder":
            inboxes = (Inbox(dp_rank, tuple(f"tcp://{host}:{port}" for port in ports)) for dp_rank, ports in ranks)
            return engine._replace(inboxes=tuple(inboxes))
        served = (encoder_rank_ports(ports[0], dp_rank=0) for _, ports in ranks)
        return engine._replace(peer=next((Peer(address, each.control, each.data) for each in served), None))


def _cache_ports(spec: PodSpec) -> dict[int, list[int]]:
    """From the pod and not from our settings, because a pool's pods differ while its parallelism or port changes."""
    ports = [port for container in spec.containers if container.name == _ENGINE_CONTAINER for port in container.ports]
    by_rank: dict[int, list[int]] = {}
    for port in sorted(ports, key=lambda one: one.container_port):
        if match := _CACHE_PORT.fullmatch(port.name):
            by_rank.setdefault(int(match[1]), []).append(port.container_port)
    return by_rank
