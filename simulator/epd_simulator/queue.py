"""The simulated router's queue waits on the simulation's clock, and takes its order from the router's own."""

from collections.abc import Callable, Generator
from typing import Any

import simpy

from epd_router.flowcontrol.fair_queue import LONGEST_PAUSE, FairQueue, Patience, Ticket
from epd_router.scheduling.types import SchedulingResult, Turn


class Queue:
    """This holds one router's requests while the engines are full."""

    def __init__(self, environment: simpy.Environment) -> None:
        self._environment, self._order = environment, FairQueue()
        self.waiting: dict[Ticket, simpy.Event] = {}

    def take_turn(
        self, ticket: Ticket, most: Patience, schedule: Callable[[Turn], SchedulingResult]
    ) -> Generator[simpy.Event, Any, SchedulingResult | None]:
        """Return the request's path once it has had its turn and there is room, or None if it is refused."""
        environment, order = self._environment, self._order
        if order.is_late(ticket, most.estimated, environment.now):
            return None
        order.add(ticket, environment.now)
        self.waiting[ticket] = environment.event()
        self.wake_head()
        deadline, released = environment.timeout(most.actual), None
        while not (released or deadline.processed):
            woken = self.waiting[ticket] = environment.event()
            if order.head() is not ticket:
                yield woken | deadline
            elif hold := (result := schedule(order.turn_of(ticket, environment.now))).hold:
                yield woken | environment.timeout(min(LONGEST_PAUSE, 1 + hold.time))
            else:
                order.release(ticket, environment.now)
                released = result
        order.discard(ticket)
        del self.waiting[ticket]
        self.wake_head()
        return released

    def wake_head(self) -> None:
        if self.waiting and (head := self._order.head()) and not self.waiting[head].triggered:
            self.waiting[head].succeed()
