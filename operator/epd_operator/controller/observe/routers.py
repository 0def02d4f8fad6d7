"""Calls a cluster's router pods, each at its own address."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec

from epd_connector.contracts.keys import ClusterKey
from epd_operator.kube.objects import name_of, role_of
from epd_operator.kube.pods import url_of
from epd_operator.render import Object

_TIMEOUT = aiohttp.ClientTimeout(5)
_LONGEST_BODY = 1 << 20

_Body = TypeVar("_Body")
KeyOf = Callable[[Object], ClusterKey | None]


class Router(NamedTuple):
    """Identifies one router pod, with the token that it accepts from the operator."""

    name: str
    url: str
    token: str

    async def ask(self, session: aiohttp.ClientSession, method: str, path: str, kind: type[_Body]) -> _Body | None:
        """Return the decoded response, or None if the call fails in any way."""
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            call = session.request(method, self.url + path, headers=headers, allow_redirects=False, timeout=_TIMEOUT)
            async with call as response:
                if not response.ok or not 0 < (response.content_length or 0) < _LONGEST_BODY:
                    return None
                return msgspec.json.decode(await response.read(), type=kind)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError):
            return None


def pod_session() -> aiohttp.ClientSession:
    """Return a session that keeps no connection open, as one would hold up a router that drains."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


def routers_among(pods: Iterable[Object], key_of: KeyOf) -> list[Router]:
    """Return the routers that run, sorted by name."""
    return sorted(
        Router(name_of(pod), url, key.operator_token() if (key := key_of(pod)) else "")
        for pod in pods
        if role_of(pod) == "router" and (url := url_of(pod))
    )
