"""Downloads media, within limits and only from permitted addresses."""

import asyncio
import socket
import ssl
import string
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from epd_router.budget import Share
from epd_router.errors import ApiError
from epd_router.media import addresses
from epd_router.media.proxies import Proxies
from epd_router.settings import MediaRules

FETCH_TIMEOUT = 30.0
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 16384
_REDIRECTS = frozenset({301, 302, 303, 307, 308})


class Allowance:
    """The bytes that all of one request's downloads may take together."""

    def __init__(self, size: int, share: Share) -> None:
        self._size, self._share = size, share
        self._spent = 0

    def check(self, size: int) -> None:
        if self._spent + size > self._size:
            message = f"The request's media URLs hold more than {self._size} bytes (router.limits.maxBodySize)"
            raise ApiError.of(413, message, "messages")

    def spend(self, size: int) -> None:
        self.repeat(size)
        self._share.take(size * 4 // 3)  # as base64

    def repeat(self, size: int) -> None:
        """A download that several parts name is held once, but an engine may get it for each."""
        self.check(size)
        self._spent += size


class _GuardedResolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that the connection will use, so a name cannot change its answer in between."""

    def __init__(self, rules: MediaRules) -> None:
        super().__init__()
        self._rules = rules

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        permitted = [one for one in found if addresses.may_connect(self._rules, host, port, one["host"])]
        if not permitted:
            raise _not_permitted(host, port)
        return permitted


class Fetcher:
    def __init__(
        self, rules: MediaRules, proxies: Proxies, ca_file: str | None, timeout: float = FETCH_TIMEOUT
    ) -> None:
        self._rules, self._proxies, self._timeout = rules, proxies, timeout
        self._resolver = _GuardedResolver(rules)
        trusted = ssl.create_default_context()
        if ca_file:
            trusted.load_verify_locations(ca_file)

        def session(**options: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=256, ssl=trusted, **options),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": "epd-router", "Accept-Encoding": "identity"},
            )

        self._direct = session(resolver=self._resolver)
        # This one resolves only the proxy's name. A tunnel to an address is not kept, as it was verified for one name.
        self._proxied = session(force_close=True)

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()

    async def fetch(self, url: str, allowance: Allowance) -> bytearray:
        # Errors name the host alone, because the rest of a presigned URL is a secret.
        target = self._permitted(url)
        try:
            async with asyncio.timeout(self._timeout):
                return await self._follow(target, allowance)
        except TimeoutError:
            raise _failed(target, f"it took more than {self._timeout:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _failed(target, type(error).__name__) from None

    async def _follow(self, target: URL, allowance: Allowance) -> bytearray:
        for _ in range(MAX_REDIRECTS + 1):
            async with await self._get(target) as response:
                if response.status == 200:
                    return await _read(response, allowance)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _failed(target, f"it answered HTTP {response.status}")
                target = self._permitted(urljoin(str(target), response.headers["Location"]))
        raise _failed(target, f"it redirected more than {MAX_REDIRECTS} times")

    async def _get(self, target: URL) -> aiohttp.ClientResponse:
        host, port = target.raw_host or "", target.port or 0
        if (proxy := self._proxies.choose(target.scheme, host, port)) is None:
            return await self._direct.get(target, allow_redirects=False)
        if addresses.is_listed(self._rules, host, port) or addresses.is_literal(host):
            return await self._proxied.get(target, proxy=proxy, allow_redirects=False)
        # A proxy that was given the name would resolve it again, and might get a private address.
        found = await self._resolver.resolve(host, port, socket.AF_UNSPEC)
        return await self._proxied.get(
            target.with_host(min(found, key=lambda one: one["family"] != socket.AF_INET)["host"]),
            proxy=proxy,
            headers={"Host": target.host_port_subcomponent or host},
            server_hostname=host if target.scheme == "https" else None,
            allow_redirects=False,
        )

    def _permitted(self, url: str) -> URL:
        target, host, port = _parse(url)
        if not addresses.may_try(self._rules, host, port):
            raise _not_permitted(host, port)
        return target


def _parse(url: str) -> tuple[URL, str, int]:
    try:
        if len(url) <= MAX_URL_LENGTH:
            # A signature covers the exact bytes, so only what cannot stand in a request line is escaped.
            target = URL(quote(url.strip(), safe=string.punctuation), encoded=True) if url.isascii() else URL(url)
            if target.scheme in ("http", "https") and target.raw_host and target.port:
                return target, target.raw_host, target.port
    except ValueError:
        pass
    message = f"A media URL must be a data URL, or an http or https URL of at most {MAX_URL_LENGTH} characters"
    raise ApiError.of(400, message, "messages")


async def _read(response: aiohttp.ClientResponse, allowance: Allowance) -> bytearray:
    allowance.check(response.content_length or 0)
    content = bytearray()
    async for chunk in response.content.iter_any():
        allowance.spend(len(chunk))
        content += chunk
    return content


def _not_permitted(host: str, port: int) -> ApiError:
    message = f"Media may not be fetched from {host} on port {port}; add it to router.media.allowedHosts"
    return ApiError.of(400, message, "messages")


def _failed(target: URL, why: str) -> ApiError:
    return ApiError.of(422, f"Cannot fetch media from {target.raw_host}: {why}", "messages")
