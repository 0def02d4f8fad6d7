"""This downloads media, within limits and only from permitted addresses."""

import asyncio
import errno
import random
import socket
import ssl
import string
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from epd_connector.contracts.router_config import FETCH_RETRY_PAUSES, FETCH_TIMEOUT, MediaRules
from epd_router.errors import ApiError
from epd_router.media import url_policy
from epd_router.media.download_limits import DownloadQuota
from epd_router.media.resolver import GuardedResolver, Resolver
from epd_router.media.url_policy import Proxies

MAX_REDIRECTS = 5
MAX_URL_LENGTH = 16384
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)})
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


class _TransientError(Exception):
    """This is a failure that another try may not meet. Its text is the cause."""


class Fetcher:
    """This follows redirects, retries and uses proxies, and applies the URL policy to every hop."""

    def __init__(
        self, rules: MediaRules, proxies: Proxies, ca_file: str | None, timeout: float = FETCH_TIMEOUT
    ) -> None:
        self._rules, self._proxies, self._timeout = rules, proxies, timeout
        self._resolver, self._proxy_resolver = GuardedResolver(rules), Resolver()
        trusted = ssl.create_default_context()
        if ca_file:
            trusted.load_verify_locations(ca_file)

        def session(**options: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                # DownloadSlots bounds the connections, as a limit here would be one queue for all requests.
                # With its cache, aiohttp would keep a lookup waiting after its request has left.
                connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False, ssl=trusted, **options),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": "epd-router", "Accept-Encoding": "identity"},
            )

        self._direct = session(resolver=self._resolver)
        # This one resolves only the proxy's name. A tunnel to an address is not kept, as it was verified for one name.
        self._proxied = session(resolver=self._proxy_resolver, force_close=True)

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()
        await self._resolver.close()
        await self._proxy_resolver.close()

    async def fetch(self, url: str, quota: DownloadQuota) -> bytearray:
        """Download a URL. The error is a 4xx if the URL is at fault, and a 5xx, which clients retry, if the host is."""
        target, redirects, pauses = self._permitted(url), 0, iter(FETCH_RETRY_PAUSES)
        try:
            async with asyncio.timeout(self._timeout):
                while redirects <= MAX_REDIRECTS:
                    try:
                        found = await self._try(target, quota)
                    except _TransientError as cause:
                        if (pause := next(pauses, None)) is None:
                            raise _failed(502, target, f"{cause} (tried {len(FETCH_RETRY_PAUSES) + 1} times)") from None
                    else:
                        if isinstance(found, bytearray):
                            return found
                        target, redirects = found, redirects + 1
                        continue
                    await asyncio.sleep(random.uniform(pause / 2, pause))
        except TimeoutError:
            raise _failed(504, target, f"it took more than {self._timeout:g} s") from None
        raise _failed(422, target, f"it redirected more than {MAX_REDIRECTS} times")

    async def _try(self, target: URL, quota: DownloadQuota) -> bytearray | URL:
        """Return the content, or where the host redirects to."""
        try:
            async with await self._get(target) as response:
                if response.status == 200:
                    return await _read(response, quota)
                if response.status in _REDIRECTS and "Location" in response.headers:
                    return self._permitted(urljoin(str(target), response.headers["Location"]))
                cause, is_transient = f"it answered HTTP {response.status}", response.status in _TRANSIENT_STATUSES
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause, is_transient = _cause_of(error)
        raise _TransientError(cause) if is_transient else _failed(422, target, cause)

    async def _get(self, target: URL) -> aiohttp.ClientResponse:
        host, port = target.raw_host or "", target.port or 0
        if (proxy := self._proxies.choose(target.scheme, host, port)) is None:
            return await self._direct.get(target, allow_redirects=False)
        if url_policy.is_listed(self._rules, host, port) or url_policy.is_literal(host):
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
        if not url_policy.may_try(self._rules, host, port):
            raise url_policy.not_permitted(host, port)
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


async def _read(response: aiohttp.ClientResponse, quota: DownloadQuota) -> bytearray:
    quota.check(response.content_length or 0)
    content = bytearray()
    try:
        async for chunk in response.content.iter_any():
            quota.spend(len(chunk))
            content += chunk
    except (aiohttp.ClientError, OSError):
        quota.refund(len(content))
        content.clear()  # the error's traceback refers to it
        raise
    return content


def _cause_of(error: Exception) -> tuple[str, bool]:
    """Say why a try failed and whether that may pass, without aiohttp's text, which can quote the URL."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}", error.status in _TRANSIENT_STATUSES
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed ({type(error).__name__})", False
    if isinstance(error, aiohttp.ClientConnectorDNSError | socket.gaierror):
        return ("there is no such name", False) if error.errno in _NO_SUCH_NAME else ("the DNS lookup failed", True)
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "its response was incomplete", True
    if isinstance(error, OSError | aiohttp.ClientConnectionError):
        why = errno.errorcode.get(getattr(error, "errno", None) or 0, type(error).__name__)
        via = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        return f"the connection{via} failed ({why})", True
    return type(error).__name__, False


def _failed(status: int, target: URL, why: str) -> ApiError:
    """Return an error that names the host alone, because the rest of a presigned URL is a secret."""
    return ApiError.of(status, f"Cannot fetch media from {target.raw_host}: {why}", "messages")
