"""Bounds the bytes of bodies and downloads that all requests hold together."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from epd_router.errors import ApiError

_LEAST_FREED = 1 / 64
"""Making room looks at every request, so it makes enough for many reads."""
_FULL = "The router holds as many bytes of requests as it may (router.limits.maxTotalSize)"
_GAVE_WAY = "The router ran out of room, and this request was among the slowest or largest (router.limits.maxTotalSize)"


class Sheddable(Protocol):
    """A request that can be ended to make room."""

    @property
    def is_uploading(self) -> bool: ...

    @property
    def is_stalled(self) -> bool:
        """Whether it is kept waiting for its body, for a download or for the response to be read."""

    def shed(self, status: int, message: str) -> None: ...


@dataclass
class MemoryLimiter:
    size: int
    held: int = 0
    holders: dict["Reservation", Sheddable] = field(default_factory=dict)


class Reservation:
    """One request's part of the budget. It grows as bytes arrive, so a client cannot take room by announcing a body.

    When room runs out, stalled requests give way, and then uploads that hold more than this request would. Uploads of
    one size therefore do not end each other.
    """

    def __init__(self, budget: MemoryLimiter) -> None:
        self._budget = budget
        self._taken = self._announced = 0
        self.downloads_awaited_since: float | None = None
        """When the request's downloads began or last made headway, while they run."""

    def announce(self, size: int) -> None:
        """Refuse a body of this size if no room could be made for it."""
        self._announced = size
        self._in_the_way(size)

    def take(self, size: int) -> None:
        self._make_room(size)
        self._add(size)

    def keep(self, size: int) -> None:
        """Count bytes that are in memory already, such as a response, even if no room can be made for them."""
        with suppress(ApiError):
            self._make_room(size)
        self._add(size)

    def release(self) -> None:
        self._add(-self._taken)

    def _add(self, size: int) -> None:
        self._budget.held += size
        self._taken += size

    def _make_room(self, size: int) -> None:
        for share in self._in_the_way(size):
            share.release()
            self._budget.holders.pop(share).shed(429, _GAVE_WAY)

    def _in_the_way(self, size: int) -> list["Reservation"]:
        budget = self._budget
        if (lacking := budget.held + size - budget.size) <= 0:
            return []
        if self._taken + size > budget.size:
            raise ApiError.of(413, f"The request holds over {budget.size} bytes (router.limits.maxTotalSize)")
        own = max(self._announced, self._taken + size)
        ranks = {
            share: (holder.is_stalled, share._taken)
            for share, holder in budget.holders.items()
            if share is not self and share._taken
            if holder.is_stalled or (holder.is_uploading and share._taken > own)
        }
        shares, freed = list[Reservation](), 0
        for share in sorted(ranks, key=ranks.__getitem__, reverse=True):
            if freed >= max(lacking, budget.size * _LEAST_FREED):
                break
            shares.append(share)
            freed += share._taken
        if freed < lacking:
            raise ApiError.of(429, _FULL)
        return shares
