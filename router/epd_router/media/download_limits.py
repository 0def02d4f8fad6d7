"""Decides how many of a request's downloads run at once.

A request always has one slot of its own, and borrows more from a shared pool if they are free. It never waits for the
pool, so no silent host, and no number of them, holds up another request. The router has at most one download for each
request in flight, and the pool's size more.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from epd_router.errors import ApiError
from epd_router.tasks import together

_HEADWAY = 1 << 16
SHARED_SLOTS = 256
SLOTS_PER_REQUEST = 16

_T = TypeVar("_T")


class Reservation(Protocol):
    """A request's part of the router's memory limit, as downloads need it."""

    downloads_awaited_since: float | None

    def take(self, size: int) -> None: ...


class DownloadQuota:
    """The bytes that all of one request's downloads may take together."""

    def __init__(self, size: int, share: Reservation) -> None:
        self._size, self._share = size, share
        self._spent = self._held = self._taken = 0

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Meanwhile, a request whose hosts send too little gives way when the router is full."""
        self._share.downloads_awaited_since = time.monotonic()
        try:
            yield
        finally:
            self._share.downloads_awaited_since = None

    def check(self, size: int) -> None:
        if self._spent + size > self._size:
            message = f"The request's media URLs hold more than {self._size} bytes (router.limits.maxBodySize)"
            raise ApiError.of(413, message, "messages")

    def spend(self, size: int) -> None:
        self.repeat(size)
        if (self._held + size) // _HEADWAY > self._held // _HEADWAY:
            self._share.downloads_awaited_since = time.monotonic()
        self._held += size
        if (more := self._held * 4 // 3 - self._taken) > 0:  # as base64
            self._share.take(more)
            self._taken += more

    def refund(self, size: int) -> None:
        """Forget the bytes of a failed try. The next try uses the room that they took."""
        self._spent -= size
        self._held -= size

    def repeat(self, size: int) -> None:
        """A download that several parts name is held once, but an engine may get it for each."""
        self.check(size)
        self._spent += size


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
