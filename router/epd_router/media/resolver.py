"""Resolves the names of media hosts, so that a silent name server holds up only its own domain.

A lookup blocks a thread and cannot be cancelled, and the event loop has only a few threads, which other work needs too.
"""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from weakref import WeakValueDictionary

from aiohttp.abc import AbstractResolver, ResolveResult

LOOKUPS = 128
LOOKUPS_PER_DOMAIN = 4
_NUMERIC = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV


class Resolver(AbstractResolver):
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


def _look_up(host: str, port: int, family: socket.AddressFamily) -> list[ResolveResult]:
    found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
    return [
        ResolveResult(hostname=host, host=str(address[0]), port=port, family=kind, proto=proto, flags=_NUMERIC)
        for kind, _, proto, _, address in found
    ]


def _release(held: ExitStack, lookup: asyncio.Future[list[ResolveResult]]) -> None:
    held.close()
    lookup.exception()  # or asyncio would log the failure of a lookup that nobody waits for
