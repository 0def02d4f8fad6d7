"""Gives leases back, each under the key of the engine that granted it."""

import asyncio
from collections.abc import Callable

from epd_connector.contracts.handoff import Offer, Ticket
from epd_connector.transport.leases import LeaseKeeper
from epd_router.engine_client.keyring import HeldKey

MAX_KEEPERS = 4
_PAUSE = 0.02

Release = Callable[[HeldKey, Ticket | Offer], None]


class Leases:
    def __init__(self, control_timeout: float) -> None:
        self._control_timeout = control_timeout
        self._keepers: dict[str, LeaseKeeper] = {}

    def release(self, key: HeldKey, handle: Ticket | Offer) -> None:
        keeper = self._keepers.pop(key.id, None) or LeaseKeeper(key.secret, self._control_timeout, _PAUSE)
        self._keepers[key.id] = keeper
        keeper.release(handle)
        if len(self._keepers) > MAX_KEEPERS:
            longest_unused = self._keepers.pop(next(iter(self._keepers)))
            asyncio.get_running_loop().run_in_executor(None, longest_unused.close)

    def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.close()
