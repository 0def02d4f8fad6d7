"""Each engine has a link, and the connections on a link share its bandwidth equally, in each direction.

A transfer moves at the smaller of its two shares. As with the bundled connectors, a consumer has only a few connections
to one producer, and transfers queue for them. A long prompt's pages are striped over all, so long prompts take turns.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import simpy

from epd_connector.contracts.ranks import MAX_TRANSFERS_PER_ENGINE, SMALLEST_STRIPE

_DONE = 1.0
"""Fewer bytes than this are an error of rounding."""


@dataclass(eq=False, slots=True)
class Link:
    """This is one engine's connection to the network."""

    bandwidth: float
    """In bytes a millisecond."""
    sending: int = 0
    receiving: int = 0
    """These two count connections."""
    pulls: dict["Link", deque["_Transfer"]] = field(default_factory=dict)
    """By producer, with those that run first."""
    sent: float = 0
    received: float = 0

    @property
    def busy(self) -> float:
        """Return the time that its bytes so far take, in the direction that has more."""
        return max(self.sent, self.received) / self.bandwidth


@dataclass(eq=False, slots=True)
class _Transfer:
    producer: Link
    consumer: Link
    left: float
    on_done: Callable[[], None]
    connections: int
    rate: float = 0.0
    is_running: bool = False


class Network:
    """This moves bytes between links."""

    def __init__(self, environment: simpy.Environment) -> None:
        self._environment = environment
        self._running: list[_Transfer] = []
        self._at = 0.0
        self._version = 0

    def transfer(
        self, producer: Link, consumer: Link, size: float, on_done: Callable[[], None], *, striped: bool = False
    ) -> None:
        connections = max(1, min(MAX_TRANSFERS_PER_ENGINE, int(size // SMALLEST_STRIPE))) if striped else 1
        producer.sent += size
        consumer.received += size
        queue = consumer.pulls.setdefault(producer, deque())
        queue.append(_Transfer(producer, consumer, size, on_done, connections))
        if len(queue) <= MAX_TRANSFERS_PER_ENGINE:
            self._advance()
            self._start(queue)
            self._share()

    def _start(self, queue: deque[_Transfer]) -> None:
        """Run each transfer for whose first stripe there is a connection."""
        taken = 0
        for transfer in queue:
            if taken >= MAX_TRANSFERS_PER_ENGINE:
                return
            taken += transfer.connections
            if not transfer.is_running:
                transfer.is_running = True
                transfer.producer.sending += transfer.connections
                transfer.consumer.receiving += transfer.connections
                self._running.append(transfer)

    def _advance(self) -> None:
        passed, self._at = self._environment.now - self._at, self._environment.now
        for transfer in self._running:
            transfer.left -= passed * transfer.rate

    def _share(self) -> None:
        """Set every rate anew, and wake when the first transfer would end."""
        self._version += 1
        for each in self._running:
            producer, consumer = each.producer, each.consumer
            share = min(producer.bandwidth / producer.sending, consumer.bandwidth / consumer.receiving)
            each.rate = each.connections * share
        if self._running:
            soonest = max(0.0, min(each.left / each.rate for each in self._running))
            self._environment.timeout(soonest).callbacks.append(partial(self._finish, self._version))

    def _finish(self, version: int, _: simpy.Event) -> None:
        if version != self._version:
            return
        self._advance()
        done = [transfer for transfer in self._running if transfer.left < _DONE]
        for transfer in done:
            self._running.remove(transfer)
            transfer.producer.sending -= transfer.connections
            transfer.consumer.receiving -= transfer.connections
            (queue := transfer.consumer.pulls[transfer.producer]).remove(transfer)
            self._start(queue)
        self._share()
        for transfer in done:
            transfer.on_done()
