"""The fair queue orders the requests that wait for room on the engines. It has no clock, so the simulator runs it too.

A higher priority goes first. Within one, tenants get equal shares of the tokens that are released. Within a tenant, so
does each class of sizes, in the order of arrival. So a small request passes large ones, as its class has used little,
and a large one still gets its share. Times are in milliseconds.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from epd_connector.contracts.router_config import Slo
from epd_router.scheduling.types import Turn

LONGEST_PAUSE = 100.0
"""The request whose turn it is looks for room whenever a call ends, and at least this often."""
_SMALLEST_CLASS, _CLASS_WIDTH = 256, 4
_CREDIT = 1 << 17
"""The tokens that a tenant can save up. A target keeps its queue short, and so often empty, however much it sends."""
_OWED = 2
"""A tenant that is behind its share may wait so many times as long."""
_LONG_STUCK = 1000.0
_PACE_KEPT = 0.97
_PACE_FADES_IN = 10_000.0
"""A flow's pace fades with each release, and with the time for which the flow is empty."""


@dataclass(eq=False, slots=True)
class Ticket:
    """A ticket is one request's place in the queue."""

    tenant: str
    priority: int
    tokens: float
    """Those that the engines must compute or write for it."""

    @property
    def size_class(self) -> int:
        return math.ceil(math.log(max(1, self.tokens / _SMALLEST_CLASS), _CLASS_WIDTH))


@dataclass(slots=True)
class _Flow:
    """A flow is the tickets of one priority, tenant or class. The first two share their turns among `flows`."""

    credit: float = 0.0
    flows: dict[Hashable, "_Flow"] = field(default_factory=dict)
    tickets: dict[Ticket, None] = field(default_factory=dict)
    tokens: float = 0.0
    served: float = 0.0
    clock: float = 0.0
    """What its flow that last had a turn had been served. One that was idle starts from here, less the credit."""
    moved_at: float = 0.0
    released: float = 0.0
    took: float = 0.0
    """These two are its recent pace, up to `moved_at`, of the time in which it had tickets."""

    def start_of(self, key: Hashable) -> float:
        flow = self.flows.get(key) or _Flow()
        return flow.served if flow.tickets else max(flow.served, self.clock - self.credit)

    def head(self) -> Ticket:
        if not self.flows:
            return next(iter(self.tickets))
        heads = [(flow.served, flow.head()) for flow in self.flows.values() if flow.tickets]
        return min(heads, key=lambda each: each[0] + each[1].tokens)[1]

    def ahead(self, key: Hashable) -> float:
        """Return how many of its tokens would be released before a new ticket of this flow."""
        end = self.start_of(key) + (self.flows[key].tokens if key in self.flows else 0.0)
        return sum(min(flow.tokens, max(0.0, end - flow.served)) for flow in self.flows.values())

    def time_for(self, tokens: float, now: float) -> float:
        """Estimate how long it takes to release so many. At best, its first ticket goes right now."""
        return tokens * (self.took + now - self.moved_at) / (self.released + self.head().tokens) if self.tickets else 0


class FairQueue:
    """This holds the tickets."""

    def __init__(self) -> None:
        self._priorities: dict[int, _Flow] = {}

    def head(self) -> Ticket | None:
        """Return the ticket whose turn it is."""
        priorities = [priority for priority, flow in self._priorities.items() if flow.tickets]
        return self._priorities[max(priorities)].head() if priorities else None

    def turn_of(self, ticket: Ticket, now: float) -> Turn:
        flow = self._priorities[ticket.priority]
        stuck = now - flow.moved_at
        return Turn(len(flow.tickets) - 1, self._is_owed(ticket) + 2 * stuck / (stuck + _LONG_STUCK))

    def waiting(self, priority: int, tenant: str) -> int:
        return len(self._flows(priority, tenant)[-1].tickets)

    def time_to_empty(self, priority: int, tenant: str, now: float) -> float:
        """Estimate when the tickets that a tenant has now will be gone. Its pace allows for other tenants."""
        flow = self._flows(priority, tenant)[-1]
        return flow.time_for(flow.tokens, now)

    def is_late(self, ticket: Ticket, most: float, now: float) -> bool:
        """Return whether a new ticket would probably wait longer than this."""
        flow = self._flows(ticket.priority, ticket.tenant)[-1]
        return flow.time_for(flow.ahead(ticket.size_class), now) > most * (_OWED if self._is_owed(ticket) else 1)

    def add(self, ticket: Ticket, now: float) -> None:
        flows = self._flows(ticket.priority, *(keys := (ticket.tenant, ticket.size_class)))
        for key, (parent, flow) in zip(keys, pairwise(flows), strict=True):
            flow.served = parent.start_of(key)
        for flow in flows:
            if not flow.tickets:
                kept = math.exp((flow.moved_at - now) / _PACE_FADES_IN)
                flow.took, flow.released, flow.moved_at = kept * flow.took, kept * flow.released, now
            flow.tickets[ticket] = None
            flow.tokens += ticket.tokens

    def release(self, ticket: Ticket, now: float) -> None:
        """Take out a ticket whose request goes to the engines."""
        flows = self._flows(ticket.priority, ticket.tenant, ticket.size_class)
        for parent, flow in pairwise(flows):
            parent.clock = max(parent.clock, flow.served)
            flow.served += ticket.tokens
        for flow in flows:
            flow.took, flow.moved_at = _PACE_KEPT * (flow.took + now - flow.moved_at), now
            flow.released = _PACE_KEPT * (flow.released + ticket.tokens)
        self.discard(ticket)

    def discard(self, ticket: Ticket) -> None:
        """Take out a ticket, unless it is out already."""
        for flow in self._flows(ticket.priority, ticket.tenant, ticket.size_class):
            if ticket in flow.tickets:
                del flow.tickets[ticket]
                flow.tokens = flow.tokens - ticket.tokens if flow.tickets else 0.0

    def _is_owed(self, ticket: Ticket) -> bool:
        (flow,) = self._flows(ticket.priority)
        return flow.start_of(ticket.tenant) + ticket.tokens < flow.clock

    def _flows(self, priority: int, *keys: Hashable) -> list[_Flow]:
        """Return the flow of a priority, and those below it along these keys."""
        flows = [self._priorities.get(priority) or self._priorities.setdefault(priority, _Flow(_CREDIT))]
        for key in keys:
            flows.append(flows[-1].flows.get(key) or flows[-1].flows.setdefault(key, _Flow()))
        return flows


class Patience(NamedTuple):
    """A request is refused at once if its wait is estimated at more than `estimated`, and else after `actual`."""

    estimated: float
    actual: float
    field: str
    """The setting from which these follow."""


def patience(priority: int, slo: Slo, request_timeout: float) -> Patience:
    """Under overload every request waits for about `estimated`, and needs the rest of its target on the engines."""
    timeout = 1000 * request_timeout
    if slo.ttft and slo.applies_to(priority):
        return Patience(1000 * slo.ttft / 4, min(timeout * 3 / 4, 1000 * slo.ttft * 5), "slo.ttft")
    return Patience(timeout / 2, timeout * 3 / 4, "router.limits.requestTimeout")
