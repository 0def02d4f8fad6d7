"""Bounds the requests in flight. One counts from when its body is in, so that an upload holds no place."""

from epd_router.errors import ApiError
from epd_router.flowcontrol.memory_limiter import Sheddable


class Admission:
    def __init__(self, most: int) -> None:
        self._most = most
        self.in_flight: set[Sheddable] = set()

    def check(self) -> None:
        """Refuse a request that would find no place, before its body is read."""
        self._in_the_way()

    def admit(self, request: Sheddable) -> None:
        if stalled := self._in_the_way():
            self.in_flight.remove(stalled)
            stalled.shed(
                429,
                "The router is full, and this request's client or media host had stalled (router.limits.maxInFlight)",
            )
        self.in_flight.add(request)

    def _in_the_way(self) -> Sheddable | None:
        if len(self.in_flight) < self._most:
            return None
        if stalled := next((request for request in self.in_flight if request.is_stalled), None):
            return stalled
        raise ApiError.of(429, f"The router is serving {self._most} requests already (router.limits.maxInFlight)")
