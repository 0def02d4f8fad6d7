"""How one request's embeddings get from the encoders to the engines that read them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from epd_router.api.parts import Part
from epd_router.api.request import Call
from epd_router.api.request_json import Json
from epd_router.engine_client.engine import Engine
from epd_router.errors import EngineFailure
from epd_router.scheduling.lineups import Lineup
from epd_router.state.encodings import Encoding, Media


class Delivery(ABC):
    possible = True
    """Whether the lineup has an engine that can receive embeddings."""
    serves_any_engine = False
    """Whether other requests can use what an encoder answered."""

    def __init__(self, media: Media) -> None:
        self._media = media

    @abstractmethod
    def suits(self, lineup: Lineup) -> bool:
        """Whether another attempt, on these engines, can use what has been encoded."""

    @abstractmethod
    def for_encoder(self, part: Part, others: Sequence[Engine]) -> Json:
        """The `ec_transfer_params` for one call to an encoder. Of the others, the first most likely has the item."""

    @abstractmethod
    def _is_handed_over(self, entry: object) -> bool:
        """Whether an entry of an encoder's answer says that the item can be had."""

    @abstractmethod
    def for_consumer(self, engine: Engine) -> Json:
        """The `ec_transfer_params` for a prefill or decode engine."""

    @abstractmethod
    def is_needed_by(self, engine: Engine) -> bool:
        """Whether this engine can fail the request for want of an item."""

    @abstractmethod
    def release(self) -> None:
        """Forget the encodings, and give back what engines still hold for them."""

    def is_pushed_to(self, engine: Engine) -> bool:
        """Whether this engine will wait for the items, and say nothing of their transfer."""
        return False

    def write(self, part: Part) -> Json:
        return self._media.for_consumer(part)

    def with_late_release(self, call: Call) -> Call:
        """A call to an encoder, set to end the leases of an answer that comes too late."""
        return call

    def accept(self, encoder: Engine, part: Part, entries: Json) -> None:
        """Keep the `ec_transfer_params` of an encoder's answer, or raise EngineFailure."""
        if not entries or not all(map(self._is_handed_over, entries.values())):
            raise EngineFailure("no_handoff")
        self._media.encodings[self._media.id_of(part)] = Encoding.read(encoder, part.modality, entries)

    def answered(self, engine: Engine) -> None:  # noqa: B027 (only some protocols care)
        """The engine has begun its answer."""
