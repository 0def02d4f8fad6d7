"""With vLLM's ECMooncakeConnector an encoder pushes each item into one data rank, under an id that the router gives."""

import secrets
from collections.abc import Collection, Sequence
from functools import partial

import zmq
import zmq.asyncio

from epd_router.api.parts import Part
from epd_router.api.request_json import Json
from epd_router.connectors.background_tasks import BackgroundTasks
from epd_router.connectors.base import EmbeddingTransfer
from epd_router.engine_client.engine import Engine
from epd_router.state.encodings import Media

_ID = "transfer_id"


class MooncakeEmbeddings(EmbeddingTransfer):
    """The items go to the one consumer that was chosen before they were encoded."""

    def __init__(self, media: Media, consumer: Engine, tasks: BackgroundTasks) -> None:
        super().__init__(media)
        self._consumer, self._inbox, self._tasks = consumer, consumer.inbox, tasks
        self._unclaimed: set[str] = set()
        self.is_possible = bool(self._inbox)

    def suits(self, consumer: Engine) -> bool:
        return False  # an engine drops what was pushed for a request as soon as that request ends

    def for_encoder(self, part: Part, others: Sequence[Engine]) -> Json:
        # They are matched by position, as only the engine knows its identifiers. A video can bring its sound.
        ids = [secrets.token_hex(16) for _ in range(2 if part.modality == "video" else 1)]
        self._unclaimed.update(ids)
        return {"consumer_zmq": self._inbox[0], "ec_items": [{_ID: one} for one in ids]}

    def _is_handed_over(self, entry: object) -> bool:
        return isinstance(entry, dict) and isinstance(one := entry.get(_ID), str) and one in self._unclaimed

    def for_consumer(self, engine: Engine) -> Json:
        if not self.is_pushed_to(engine):
            return {}
        return {"ec_items": [{"mm_hash": name, _ID: entry[_ID]} for name, entry in self._media.entries().items()]}

    def write(self, part: Part) -> Json:
        written = super().write(part)
        if self._media.is_encoded:
            return written
        # An engine that expects no push dies if one for the same item lands in the middle of a scheduling step.
        return {**written, "uuid": f"{written['uuid']}-unpushed"}

    def consumed_by(self, engine: Engine) -> None:
        if self.is_pushed_to(engine):
            self._unclaimed -= {entry[_ID] for entry in self._media.entries().values()}

    def release(self) -> None:
        """Cancel the pushes that no request claimed, which would hold room in the consumer for five minutes."""
        self._media.encodings.clear()
        if self._unclaimed:
            for address in self._inbox:
                self._tasks.start(partial(_cancel, address, sorted(self._unclaimed)), f"cancel pushes at {address}")
        self._unclaimed.clear()

    def is_pushed_to(self, engine: Engine) -> bool:
        # All items or none: an engine that is told of one push waits for every item, even if it has the bytes.
        return engine == self._consumer and self._media.is_encoded


async def _cancel(address: str, transfer_ids: Collection[str]) -> None:
    """Cancel pushes. This also refuses a push that has yet to begin, and waits out one that is being written."""
    with zmq.asyncio.Context.instance().socket(zmq.REQ) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, 1)
        socket.connect(address)
        for transfer_id in transfer_ids:
            await socket.send_json({"op": "cancel", _ID: transfer_id})
            await socket.recv()
