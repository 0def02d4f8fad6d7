"""Bounds the bytes of bodies and downloads that all requests hold together."""

from dataclasses import dataclass

from epd_router.errors import ApiError


@dataclass
class Budget:
    size: int
    held: int = 0


class Share:
    """One request's. It grows as bytes arrive, so a client cannot take room by announcing a body."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._taken = 0

    def check(self, size: int) -> None:
        if self._budget.held + size > self._budget.size:
            if self._taken + size > self._budget.size:
                raise ApiError.of(413, f"The request holds over {self._budget.size} bytes (router.limits.maxTotalSize)")
            raise ApiError.of(429, "The router holds as many bytes of requests as it may (router.limits.maxTotalSize)")

    def take(self, size: int) -> None:
        self.check(size)
        self._budget.held += size
        self._taken += size

    def release(self) -> None:
        self._budget.held -= self._taken
        self._taken = 0
