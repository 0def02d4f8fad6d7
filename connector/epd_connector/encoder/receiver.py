"""One consuming rank: fetches, holds and loads the items that its scheduler names."""

import functools
import time
from collections import deque
from collections.abc import Callable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from epd_connector.contracts.failures import Reason, logger
from epd_connector.contracts.metrics import Outcome, Stats
from epd_connector.contracts.ranks import CHUNK_SIZE
from epd_connector.contracts.settings import EncoderCacheSettings
from epd_connector.encoder import tensors
from epd_connector.encoder.orders import ConsumerOrders, Fetch
from epd_connector.encoder.output import Output
from epd_connector.memory.copier import Copier
from epd_connector.memory.embeddings import upload
from epd_connector.transport.dialer import Dialer
from epd_connector.transport.handshake import Credentials
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Item, ReadItem, Welcome
from epd_connector.transport.puller import Part, Puller

SEARCHES_AT_ONCE = 16

Source = Callable[[Fetch], Output | None]
"""A place that may have an item. It can block, for a bounded time."""


class EmbeddingReceiver:
    def __init__(
        self,
        credentials: Credentials,
        settings: EncoderCacheSettings,
        device: torch.device,
        stats: Stats,
        sources: Sequence[Source] = (),
    ) -> None:
        """The sources are tried in order, for an item that has no offer or whose encoder fails."""
        self._settings, self._device, self._sources = settings, device, sources
        self._copier = Copier(device, budget=2 * CHUNK_SIZE)
        self._dialer = Dialer(credentials, settings.control_timeout)
        self._puller = Puller(settings.transfer_timeout, stats)
        # As with transfers, the scheduler orders a search only once it has memory for the item.
        self._searchers = ThreadPoolExecutor(SEARCHES_AT_ONCE, thread_name_prefix="epd-search")
        self._pulling: dict[str, Fetch] = {}
        self._searched: deque[Outcome] = deque()
        self.items: dict[str, torch.Tensor] = {}

    def step(self, orders: ConsumerOrders, runner_cache: MutableMapping[str, torch.Tensor]) -> None:
        deadline = time.monotonic() + self._settings.transfer_timeout
        for identifier in orders.load:
            runner_cache[identifier] = upload(self.items[identifier], self._device, self._copier, deadline)
        for identifier in orders.drop:
            self.items.pop(identifier, None)
        for fetch in orders.fetch:
            if fetch.peer:
                self._pulling[fetch.identifier] = fetch
                part = Part(fetch.peer, functools.partial(self._pull, fetch))
                self._puller.start(fetch.identifier, fetch.peer, [part])
            else:
                self._start_search(fetch, Reason.NOT_OFFERED)
        if orders.fetch and orders.patience:
            self._puller.wait(orders.patience)

    def take_outcomes(self) -> list[Outcome]:
        outcomes = [self._searched.popleft() for _ in range(len(self._searched))]
        for outcome in self._puller.take_outcomes():
            fetch = self._pulling.pop(outcome.name)
            if outcome.failure and self._sources:
                self._start_search(fetch, outcome.failure)
            else:
                outcomes.append(outcome)
        return outcomes

    def close(self) -> None:
        self._dialer.close()
        self._puller.close()
        self._searchers.shutdown(wait=False, cancel_futures=True)

    def _pull(self, fetch: Fetch, deadline: float) -> int:
        def exchange(link: Link, _: Welcome) -> Output:
            link.send(ReadItem(fetch.identifier))
            return tensors.receive(link, link.receive(Item), fetch.rows, self._settings.buffer_size)

        assert fetch.peer
        return self._hold(fetch, self._dialer.call(fetch.peer, deadline, exchange))

    def _start_search(self, fetch: Fetch, otherwise: Reason) -> None:
        self._searchers.submit(self._search, fetch, time.monotonic(), otherwise)

    def _search(self, fetch: Fetch, start: float, otherwise: Reason) -> None:
        outcome = Outcome(fetch.identifier, failure=otherwise)
        try:
            for source in self._sources:
                if time.monotonic() > start + self._settings.transfer_timeout:
                    break
                if (output := source(fetch)) and output.shape.rows == fetch.rows:
                    outcome = Outcome(fetch.identifier, self._hold(fetch, output), time.monotonic() - start)
                    break
        except Exception:
            logger.exception("Could not search for %s", fetch.identifier)
        self._searched.append(outcome)

    def _hold(self, fetch: Fetch, output: Output) -> int:
        self.items[fetch.identifier] = tensors.as_tensor(output)
        return len(output.memory)
