"""This bounds a request's downloads: their bytes together, and how many run at once.

A request always has one slot of its own, and borrows more from a shared pool if they are free. It never waits for the
pool, so no silent host, and no number of them, holds up another request. The router has at most one download for each
request in flight, and the pool's size more.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from epd_router.errors import ApiError
from epd_router.media.tasks import together

_PROGRESS_STEP = 1 << 16
SHARED_SLOTS = 256
SLOTS_PER_REQUEST = 16

_T = TypeVar("_T")


class Reservation(Protocol):
    """This is what downloads need of a request's reservation in the memory limiter."""

    downloads_awaited_since: float | None

    def take(self, size: int) -> None: ...


class DownloadQuota:
    """This counts the bytes of one request's downloads, against its own limit and the router's memory."""

    def __init__(self, size: int, reservation: Reservation) -> None:
        self._size, self._reservation = size, reservation
        self._spent = self._held = self._taken = 0

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Mark the request as waiting for hosts. If they send too little, it is shed when the router is full."""
        self._reservation.downloads_awaited_since = time.monotonic()
        try:
            yield
        finally:
            self._reservation.downloads_awaited_since = None

    def check(self, size: int) -> None:
        """Raise 413 unless so many more bytes fit."""
        if self._spent + size > self._size:
            message = f"The request's media URLs hold more than {self._size} bytes (router.limits.maxBodySize)"
            raise ApiError.of(413, message, "messages")

    def spend(self, size: int) -> None:
        """Count bytes that have arrived, and reserve memory for them."""
        self.repeat(size)
        if (self._held + size) // _PROGRESS_STEP > self._held // _PROGRESS_STEP:
            self._reservation.downloads_awaited_since = time.monotonic()
        self._held += size
        if (more := self._held * 4 // 3 - self._taken) > 0:  # as base64
            self._reservation.take(more)
            self._taken += more

    def refund(self, size: int) -> None:
        """Forget the bytes of a failed try. The next try uses the room that they took."""
        self._spent -= size
        self._held -= size

    def repeat(self, size: int) -> None:
        """Count a download again for other parts that name it. It is held once, but an engine may get it for each."""
        self.check(size)
        self._spent += size


class DownloadSlots:
    """This is the pool of slots that all requests' downloads share."""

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
