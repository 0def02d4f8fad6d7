"""The ports that users open: with vLLM's event flags, and in their pod templates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from epd_operator.api.cluster import Spec
from epd_operator.plan.pod_layout import PodRole
from epd_operator.plan.user_pods import containers
from epd_operator.plan.vllm_parser import Flags

_DEFAULT_ENDPOINTS = {"kv": "tcp://*:5557", "ec": "tcp://*:6558"}


@dataclass(frozen=True)
class EventSocket:
    name: str
    field: str
    endpoint: str

    @property
    def port(self) -> int | None:
        """That of the first data rank. Zero leaves the choice to the system, and None is an endpoint with no port."""
        match = re.fullmatch(r"tcp://.+:([0-9]{1,9})", self.endpoint)
        return int(match[1]) if match else None


@dataclass(frozen=True)
class DeclaredPort:
    container: str
    name: str | None
    port: int
    field: str


def event_sockets(flags: Flags) -> Iterator[EventSocket]:
    """The TCP sockets that vLLM's publishers bind."""
    for cache, default in _DEFAULT_ENDPOINTS.items():
        flag, config = flags.last(f"--{cache}-events-config"), flags.mapping(f"--{cache}-events-config")
        # pydantic reads all of these as true, and a dotted key's `True` stays text.
        enabled = str(config.get(f"enable_{cache}_cache_events")).lower() in ("true", "t", "yes", "y", "on", "1")
        if not flag or not enabled or config.get("publisher") == "null":
            continue
        endpoint, replay = str(config.get("endpoint", default)), str(config.get("replay_endpoint"))
        # A publisher connects to an endpoint that has no wildcard.
        if endpoint.startswith("tcp://") and ("*" in endpoint or "::" in endpoint):
            yield EventSocket(f"{cache}-events", flag.path, endpoint)
        if replay.startswith("tcp://"):
            yield EventSocket(f"{cache}-replay", flag.path, replay)


def declared_ports(spec: Spec, role: PodRole) -> Iterator[DeclaredPort]:
    """The TCP ports of the containers that run while the pod serves."""
    pod = spec.pod_template_of(role).get("spec", {})
    sidecars = [each for each in pod.get("initContainers", []) if each.get("restartPolicy") == "Always"]
    for container in (*pod.get("containers", []), *sidecars):
        for port in container.get("ports", []):
            if port.get("protocol", "TCP") == "TCP" and (number := port.get("containerPort")):
                field = _field_of(spec, role, container["name"], number)
                yield DeclaredPort(container["name"], port.get("name"), number, field)


def _field_of(spec: Spec, role: PodRole, name: str, number: int) -> str:
    ports = [port["containerPort"] for container in containers(spec, role, name) for port in container["ports"].items()]
    return [port.path for port in ports if port.value == number][-1]
