"""The operator gives a router its settings in the environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from epd_connector.contracts.keys import KEY_VARIABLE, ClusterKey
from epd_connector.contracts.router_config import CONFIG_VARIABLE, DEFAULT_PORT, Config
from epd_router.media.url_policy import Proxies


@dataclass(frozen=True)
class Settings:
    """These are read once, at the start."""

    config: Config
    key: ClusterKey
    host: str | None
    """None is every interface."""
    port: int
    namespace: str
    pods_file: Path | None
    proxies: Proxies
    ca_file: str | None
    exports_traces: bool = False

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Read the settings, or raise a ValueError that names the variable at fault."""
        try:
            config = msgspec.json.decode(environment.get(CONFIG_VARIABLE, ""), type=Config)
        except msgspec.DecodeError as error:
            raise ValueError(f"{CONFIG_VARIABLE} must hold the router's settings as JSON: {error}") from None
        namespace, pods_file = environment.get("EPD_NAMESPACE", ""), environment.get("EPD_PODS_FILE")
        if not namespace and not pods_file:
            raise ValueError("EPD_NAMESPACE must name the namespace of the cluster's pods")
        host, port = _listen_address(environment.get("EPD_LISTEN") or f":{DEFAULT_PORT}")
        key = ClusterKey(environment.get(KEY_VARIABLE, ""))
        ca_file = environment.get("SSL_CERT_FILE") or None
        if ca_file and not Path(ca_file).is_file():
            raise ValueError(f"SSL_CERT_FILE names {ca_file}, which is not a file")
        pods = Path(pods_file) if pods_file else None
        return cls(
            config, key, host, port, namespace, pods, Proxies(environment), ca_file, _exports_traces(environment)
        )


def _exports_traces(environment: Mapping[str, str]) -> bool:
    """OpenTelemetry's own default would send to localhost, where a pod has nothing."""
    has_endpoint = environment.get("OTEL_EXPORTER_OTLP_ENDPOINT") or environment.get(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    )
    exporter = environment.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporter not in ("otlp", "none"):
        raise ValueError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter!r}")
    return exporter == "otlp"


def _listen_address(text: str) -> tuple[str | None, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"EPD_LISTEN must be HOST:PORT, not {text!r}")
    return host.strip("[]") or None, int(port)
