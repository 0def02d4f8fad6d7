"""What the router knows of an engine that it can call."""

from msgspec import Struct

from epd_connector.handoff import Peer
from epd_router.engines.keyring import HeldKey
from epd_router.settings import Role, Stage


class Engine(Struct, frozen=True, cache_hash=True):
    """One data rank of a pod."""

    name: str
    role: Role
    fingerprint: str
    """The pod's label and its key's id: engines exchange caches only when both are equal."""
    host: str
    port: int
    key: HeldKey
    stages: frozenset[Stage]
    """Those that had a pool when the pod was made."""
    has_mooncake: bool
    restarts: int
    """Tells a new container from the old one, if the router did not see the time between them."""
    rank: int | None = None
    """None if the pod has no others, and need not be told."""
    inbox: tuple[str, ...] = ()
    """Where Mooncake's encoders push to it: an address for each TP rank, in order."""
    peer: Peer | None = None
    """Where a bundled encoder serves its outputs."""

    @property
    def authority(self) -> str:
        return host_and_port(self.host, self.port)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
