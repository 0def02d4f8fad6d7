"""Which proxy a download goes through, by the usual variables. Pure rules, with no network."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL


class Proxies:
    def __init__(self, environment: Mapping[str, str]) -> None:
        """Raises ValueError, naming the variable at fault."""
        self._proxies: dict[str, URL] = {}
        self._exempt = _variable(environment, "no_proxy")
        for scheme in "http", "https":
            if text := _variable(environment, f"{scheme}_proxy"):
                with suppress(ValueError):
                    proxy = URL(text if "://" in text else f"http://{text}")
                    if proxy.scheme in ("http", "https") and proxy.host:
                        self._proxies[scheme] = proxy
                        continue
                raise ValueError(f"{scheme.upper()}_PROXY must be an http or https URL")

    def choose(self, scheme: str, host: str, port: int) -> URL | None:
        proxy = self._proxies.get(scheme)
        return None if proxy is None or self._is_exempt(host, port) else proxy

    def _is_exempt(self, host: str, port: int) -> bool:
        for entry in self._exempt.split(","):
            with suppress(ValueError):
                if ip_address(host) in ip_network(entry.strip().strip("[]"), strict=False):
                    return True
        return bool(proxy_bypass_environment(f"{host}:{port}", {"no": self._exempt}))


def _variable(environment: Mapping[str, str], name: str) -> str:
    return (environment.get(name) or environment.get(name.upper(), "")).strip()
