"""Calls to a cluster's router pods, each at its own address."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec

from epd_connector.keys import ClusterKey
from epd_operator.controller.children.writer import role_of
from epd_operator.render import Object
from epd_operator.render.names import KEY_ID_ANNOTATION
from epd_operator.spec.plan.ports import HTTP_PORT

_TIMEOUT = aiohttp.ClientTimeout(5)
_LONGEST_ANSWER = 1 << 20

_Answer = TypeVar("_Answer")
KeyOf = Callable[[Object], ClusterKey | None]


class Router(NamedTuple):
    name: str
    url: str
    token: str

    async def ask(self, session: aiohttp.ClientSession, method: str, path: str, kind: type[_Answer]) -> _Answer | None:
        """None if it does not answer."""
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            call = session.request(method, self.url + path, headers=headers, allow_redirects=False, timeout=_TIMEOUT)
            async with call as response:
                if not response.ok or not 0 < (response.content_length or 0) < _LONGEST_ANSWER:
                    return None
                return msgspec.json.decode(await response.read(), type=kind)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError):
            return None


def pod_session() -> aiohttp.ClientSession:
    """A connection that is kept would hold up a router that drains."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


def routers_among(pods: Iterable[Object], key_of: KeyOf) -> list[Router]:
    return sorted(
        Router(pod["metadata"]["name"], url, key.operator_token() if (key := key_of(pod)) else "")
        for pod in pods
        if role_of(pod) == "router" and (url := url_of(pod))
    )


def url_of(pod: Object) -> str | None:
    status = pod.get("status", {})
    if status.get("phase") != "Running" or not (address := status.get("podIP")):
        return None
    return f"http://{f'[{address}]' if ':' in address else address}:{HTTP_PORT}"


def key_id_of(pod: Object) -> str:
    return str(pod["metadata"].get("annotations", {}).get(KEY_ID_ANNOTATION, ""))


def life_of(pod: Object) -> tuple[str, int]:
    """Changes with every restart."""
    return pod["metadata"]["uid"], sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))
