"""Admission bounds the number of requests that the router serves at once."""

from epd_router.errors import ApiError
from epd_router.flowcontrol.memory_limiter import Sheddable


class Admission:
    """This has a place for each request. One counts from when its body is in, so that an upload holds no place."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.admitted: set[Sheddable] = set()

    def check(self) -> None:
        """Refuse a request that would find no place, before its body is read."""
        self._in_the_way()

    def admit(self, request: Sheddable) -> None:
        """Give the request a place, which may be that of one that has stalled, or raise 429."""
        if stalled := self._in_the_way():
            self.admitted.remove(stalled)
            stalled.shed(
                429,
                "The router is full, and this request's client or media host had stalled (router.limits.maxInFlight)",
            )
        self.admitted.add(request)

    def _in_the_way(self) -> Sheddable | None:
        if len(self.admitted) < self._most:
            return None
        if stalled := next((request for request in self.admitted if request.is_stalled), None):
            return stalled
        raise ApiError.of(429, f"The router is serving {self._most} requests already (router.limits.maxInFlight)")
