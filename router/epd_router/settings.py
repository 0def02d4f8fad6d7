"""What the operator tells a router, read once from the environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct, field

from epd_connector.keys import KEY_VARIABLE, ClusterKey
from epd_router.media.proxies import Proxies

DEFAULT_PORT = 8000

Role = Literal["encoder", "prefill", "decode"]
Stage = Literal["encode", "prefill", "decode"]
EncoderConnector = Literal["bundled", "mooncake"]
Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]

ROLE_OF: dict[Stage, Role] = {"encode": "encoder", "prefill": "prefill", "decode": "decode"}


class Fallback(Struct, frozen=True, forbid_unknown_fields=True):
    """Whether another engine may do the work of a stage that is missing or has failed."""

    encode: bool = True
    prefill: bool = True
    decode: bool = True

    def allows(self, stage: Stage) -> bool:
        return {"encode": self.encode, "prefill": self.prefill, "decode": self.decode}[stage]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    max_body_size: Count = 64 << 20
    max_total_size: Count = 512 << 20
    max_media_items: Count = 64
    max_image_pixels: Count = 1 << 26
    max_request_pixels: Count = 1 << 28
    max_in_flight: Count = 1024
    request_timeout: Seconds = 600
    stall_timeout: Seconds = 120


class MediaRules(Struct, frozen=True, forbid_unknown_fields=True):
    allow_public: bool = True
    allowed_hosts: tuple[str, ...] = ()


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    cluster: str
    roles: frozenset[Role]
    engine_port: Annotated[int, Meta(ge=1, le=65535)] = DEFAULT_PORT
    metrics_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """A second port, which serves /metrics alone."""
    control_timeout: Seconds = 30
    encoder_connector: EncoderConnector = "bundled"
    encoder_buffer_size: Count = 1 << 30
    cross_encoder_cache: bool = False
    shared_storage: bool = False
    api_keys_file: str | None = None
    keyring_folder: str | None = None
    held_for: frozenset[Role] = frozenset()
    """The pools that are started on demand."""
    fallback: Fallback = field(default_factory=Fallback)
    limits: Limits = field(default_factory=Limits)
    media: MediaRules = field(default_factory=MediaRules)


@dataclass(frozen=True)
class Settings:
    config: Config
    key: ClusterKey
    host: str | None
    """None is every interface."""
    port: int
    namespace: str
    pods_file: Path | None
    proxies: Proxies
    ca_file: str | None

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Raises ValueError, naming the variable at fault."""
        try:
            config = msgspec.json.decode(environment.get("EPD_ROUTER_CONFIG", ""), type=Config)
        except msgspec.DecodeError as error:
            raise ValueError(f"EPD_ROUTER_CONFIG must hold the router's settings as JSON: {error}") from None
        namespace, pods_file = environment.get("EPD_NAMESPACE", ""), environment.get("EPD_PODS_FILE")
        if not namespace and not pods_file:
            raise ValueError("EPD_NAMESPACE must name the namespace of the cluster's pods")
        host, port = _listen_address(environment.get("EPD_LISTEN") or f":{DEFAULT_PORT}")
        key = ClusterKey(environment.get(KEY_VARIABLE, ""))
        ca_file = environment.get("SSL_CERT_FILE") or None
        if ca_file and not Path(ca_file).is_file():
            raise ValueError(f"SSL_CERT_FILE names {ca_file}, which is not a file")
        pods = Path(pods_file) if pods_file else None
        return cls(config, key, host, port, namespace, pods, Proxies(environment), ca_file)


def _listen_address(text: str) -> tuple[str | None, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"EPD_LISTEN must be HOST:PORT, not {text!r}")
    return host.strip("[]") or None, int(port)
