"""The peer notifier tells the cluster's other routers of this one's calls, so that they do not all pick one engine.

Each peer has its own queue and one request at a time, so one that is slow or gone holds up neither clients nor other
peers. What cannot be delivered is dropped, and the gap in the batches' numbers tells the peer so.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from http import HTTPStatus

import aiohttp
import msgspec

from epd_connector.contracts.routes import CALLS_PATH
from epd_router.engine_client.keyring import Keyring
from epd_router.prediction.ledger import Event
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.ledgers import MAX_PEERS, Batch, Ledgers

HEARTBEAT = 1.0
GATHERS_FOR = 0.005
TIMEOUT = 2.0
MAX_QUEUED = 4096
BATCH_SIZE = 48
"""An event has at most about 20 KiB, and a router reads 1 MiB."""

log = logging.getLogger(__name__)


class PeerNotifier:
    """This runs one sender for each ready router pod."""

    def __init__(self, endpoints: EndpointRegistry, ledgers: Ledgers, keyring: Keyring) -> None:
        self._endpoints, self._ledgers = endpoints, ledgers
        self._headers = {"Authorization": keyring.current.operator_header.decode()}

    async def run(self) -> None:
        senders: dict[str, asyncio.Task[None]] = {}
        async with aiohttp.ClientSession(headers=self._headers, timeout=aiohttp.ClientTimeout(TIMEOUT)) as session:
            try:
                while True:
                    wanted = set(sorted(self._endpoints.routers)[:MAX_PEERS])
                    for address in senders.keys() - wanted:
                        senders.pop(address).cancel()
                    for address in wanted - senders.keys():
                        senders[address] = asyncio.create_task(self._tell(session, address))
                    self._ledgers.drop_silent_peers()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT):
                            await self._endpoints.changed.wait()
            finally:
                for task in senders.values():
                    task.cancel()

    async def _tell(self, session: aiohttp.ClientSession, address: str) -> None:
        """Send events until cancelled, or until the address turns out to be this router's own."""
        queue, has_events = deque[Event](), asyncio.Event()
        # A peer may still know an earlier sender's numbers, and must see a gap after them.
        number, was_heard = int(asyncio.get_running_loop().time() * 1e6), True

        def add(event: Event) -> None:
            nonlocal number
            if len(queue) == MAX_QUEUED:
                queue.clear()
                number += 1
            queue.append(event)
            has_events.set()

        self._ledgers.listeners.append(add)
        try:
            while True:
                number += 1
                batch = Batch(self._ledgers.id, number, [queue.popleft() for _ in range(min(len(queue), BATCH_SIZE))])
                if (outcome := await _post(session, address, batch)) == HTTPStatus.CONFLICT:
                    return
                if was_heard and outcome != HTTPStatus.OK:
                    log.warning("The router at %s is not told of this one's calls: %s", address, outcome)
                if not (was_heard := outcome == HTTPStatus.OK):
                    await asyncio.sleep(HEARTBEAT)
                    queue.clear()
                    number += 1
                elif not queue:
                    has_events.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT):
                            await has_events.wait()
                if len(queue) < BATCH_SIZE:
                    await asyncio.sleep(GATHERS_FOR)
        finally:
            self._ledgers.listeners.remove(add)


async def _post(session: aiohttp.ClientSession, address: str, batch: Batch) -> int | str:
    """Return the peer's status, or why there is none."""
    try:
        url, body = f"http://{address}{CALLS_PATH}", msgspec.msgpack.encode(batch)
        async with session.post(url, data=body, allow_redirects=False) as response:
            return response.status
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__
