"""Decides how many of a request's downloads run at once.

A request always has one slot of its own, and borrows more from a shared pool if they are free. It never waits for the
pool, so no silent host, and no number of them, holds up another request. The router has at most one download for each
request in flight, and the pool's size more.
"""

from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from epd_router.tasks import together

SHARED_SLOTS = 256
SLOTS_PER_REQUEST = 16

_T = TypeVar("_T")


class DownloadSlots:
    def __init__(self) -> None:
        self._free = SHARED_SLOTS

    async def run(self, download: Callable[[str], Awaitable[_T]], urls: Collection[str]) -> dict[str, _T]:
        """Download one request's URLs. The first error cancels the rest."""
        results: dict[str, _T] = {}
        waiting = iter(urls)

        async def own() -> None:
            for url in waiting:
                results[url] = await download(url)

        async def borrowed() -> None:
            if self._free:
                self._free -= 1
                try:
                    await own()
                finally:
                    self._free += 1

        await together([own(), *(borrowed() for _ in range(min(len(urls), SLOTS_PER_REQUEST) - 1))])
        return results
