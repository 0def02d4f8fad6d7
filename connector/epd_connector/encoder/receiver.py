"""One consuming rank: fetches, holds and loads the items that its scheduler names."""

import functools
import time
from collections.abc import MutableMapping

import torch

from epd_connector.encoder.orders import ConsumerOrders, Fetch
from epd_connector.failures import Reason, TransferError
from epd_connector.memory.copier import Copier
from epd_connector.memory.embeddings import upload
from epd_connector.memory.host import HostMemory
from epd_connector.memory.limits import CHUNK_SIZE
from epd_connector.settings import EncoderCacheSettings
from epd_connector.stats import Outcome, Stats
from epd_connector.wire.dialer import Dialer
from epd_connector.wire.handshake import Credentials
from epd_connector.wire.link import Link
from epd_connector.wire.messages import Item, ReadItem, Welcome
from epd_connector.wire.puller import Part, Puller

_DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class EmbeddingReceiver:
    def __init__(
        self, credentials: Credentials, settings: EncoderCacheSettings, device: torch.device, stats: Stats
    ) -> None:
        self._settings, self._device = settings, device
        self._memory = HostMemory()
        self._copier = Copier(device, budget=2 * CHUNK_SIZE)
        self._dialer = Dialer(credentials, settings.control_timeout)
        self._puller = Puller(settings.transfer_timeout, stats)
        self.items: dict[str, torch.Tensor] = {}

    def step(self, orders: ConsumerOrders, runner_cache: MutableMapping[str, torch.Tensor]) -> None:
        deadline = time.monotonic() + self._settings.transfer_timeout
        for identifier in orders.load:
            runner_cache[identifier] = upload(self.items[identifier], self._device, self._copier, deadline)
        for identifier in orders.drop:
            self.items.pop(identifier, None)
        for fetch in orders.fetch:
            self._puller.start(fetch.identifier, fetch.peer, [Part(fetch.peer, functools.partial(self._fetch, fetch))])

    def take_outcomes(self) -> list[Outcome]:
        return self._puller.take_outcomes()

    def close(self) -> None:
        self._dialer.close()
        self._puller.close()

    def _fetch(self, fetch: Fetch, deadline: float) -> int:
        tensor = self._dialer.call(fetch.peer, deadline, functools.partial(self._read, fetch))
        self.items[fetch.identifier] = tensor
        return tensor.nbytes

    def _read(self, fetch: Fetch, link: Link, _: Welcome) -> torch.Tensor:
        link.send(ReadItem(fetch.identifier))
        item = link.receive(Item)
        dtype = _DTYPES.get(item.dtype)
        if dtype is None or item.rows != fetch.rows:
            raise TransferError(
                Reason.WRONG_LAYOUT,
                f"the prompt has room for {fetch.rows} embeddings, but the encoder made {item.rows} of {item.dtype}; "
                "do both pools have the same processor options?",
            )
        size = item.rows * item.width * dtype.itemsize
        if size > self._settings.buffer_size:
            raise TransferError(Reason.TOO_LARGE, f"the item has {size} bytes, more than buffer_size")
        memory = self._memory.take(size)
        link.receive_into([memory])
        return torch.frombuffer(memory, dtype=dtype).view(item.rows, item.width)
