"""This resolves the names of media hosts, so that a silent name server holds up only its own domain.

A lookup blocks a thread and cannot be cancelled, and the event loop has only a few threads, which other work needs too.
"""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from weakref import WeakValueDictionary

from aiohttp.abc import AbstractResolver, ResolveResult

from epd_connector.contracts.router_config import MediaRules
from epd_router.media import url_policy

LOOKUPS = 128
LOOKUPS_PER_DOMAIN = 4
_NUMERIC = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV


class Resolver(AbstractResolver):
    """This looks names up in threads of its own, of which one domain gets only a few."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(LOOKUPS, "resolver")
        self._free = asyncio.Semaphore(LOOKUPS)
        self._domains: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        domain = ".".join(host.lower().rstrip(".").split(".")[-2:])
        with ExitStack() as held:
            for slots in self._domains.setdefault(domain, asyncio.Semaphore(LOOKUPS_PER_DOMAIN)), self._free:
                await slots.acquire()
                held.callback(slots.release)
            lookup = asyncio.get_running_loop().run_in_executor(self._threads, _look_up, host, port, family)
            # The thread keeps its slots when the request leaves.
            lookup.add_done_callback(partial(_release, held.pop_all()))
        return await asyncio.shield(lookup)

    async def close(self) -> None:
        self._threads.shutdown(wait=False)


class GuardedResolver(AbstractResolver):
    """This checks the very addresses that a connection will use, so a name cannot resolve differently in between."""

    def __init__(self, rules: MediaRules) -> None:
        self._rules = rules
        # Names that clients choose cannot use up the threads of the names that the spec lists.
        self._listed, self._public = Resolver(), Resolver()

    async def close(self) -> None:
        await self._listed.close()
        await self._public.close()

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        resolver = self._listed if url_policy.is_listed(self._rules, host, port) else self._public
        found = await resolver.resolve(host, port, family)
        permitted = [one for one in found if url_policy.may_connect(self._rules, host, port, one["host"])]
        if not permitted:
            raise url_policy.not_permitted(host, port)
        return permitted


def _look_up(host: str, port: int, family: socket.AddressFamily) -> list[ResolveResult]:
    found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
    return [
        ResolveResult(hostname=host, host=str(address[0]), port=port, family=kind, proto=proto, flags=_NUMERIC)
        for kind, _, proto, _, address in found
    ]


def _release(held: ExitStack, lookup: asyncio.Future[list[ResolveResult]]) -> None:
    held.close()
    lookup.exception()  # or asyncio would log the failure of a lookup that nobody waits for
