"""These rules say where media may be fetched from, and through which proxy. They use no network."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from epd_connector.contracts.router_config import MediaRules
from epd_router.errors import ApiError

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")


def is_public(address: str) -> bool:
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    if isinstance(parsed, IPv6Address):
        # These forms lead to the IPv4 address that they carry.
        carried = IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else parsed.ipv4_mapped or parsed.sixtofour
        if carried is None:
            return parsed in _GLOBAL_UNICAST and parsed.is_global
        parsed = carried
    return parsed.is_global and not parsed.is_multicast


def is_literal(host: str) -> bool:
    """Return whether the HTTP client would connect to this host without resolving it."""
    return ":" in host or host.replace(".", "").isdigit()


def is_listed(rules: MediaRules, host: str, port: int) -> bool:
    name = _plain(host)
    return any(
        _plain(listed_host) == name and listed_port in ("", str(port))
        for listed_host, listed_port in map(_split, rules.allowed_hosts)
    )


def may_try(rules: MediaRules, host: str, port: int) -> bool:
    """Return whether the host is permitted, as far as that can be told before it is resolved."""
    if is_literal(host):
        return may_connect(rules, host, port, host)
    return rules.allow_public or is_listed(rules, host, port)


def may_connect(rules: MediaRules, host: str, port: int, address: str) -> bool:
    """Return whether the host is permitted at the address that it has resolved to."""
    return is_listed(rules, host, port) or (rules.allow_public and is_public(address))


def not_permitted(host: str, port: int) -> ApiError:
    message = f"Media may not be fetched from {host} on port {port}; add it to router.media.allowedHosts"
    return ApiError.of(400, message, "messages")


def _split(entry: str) -> tuple[str, str]:
    if entry.startswith("["):
        host, _, port = entry[1:].partition("]")
        return host, port.removeprefix(":")
    if entry.count(":") > 1:
        return entry, ""
    host, _, port = entry.partition(":")
    return host, port


def _plain(host: str) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        return host.lower().removesuffix(".")


class Proxies:
    """This reads HTTP_PROXY, HTTPS_PROXY and NO_PROXY, and raises ValueError with the name of a malformed one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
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
        """Return the proxy for a download, or None if it goes direct."""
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
