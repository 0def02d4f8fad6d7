"""The bundled encoder connector: an encoder offers an item under a lease, and any engine may pull it."""

from collections.abc import Callable

from epd_connector.handoff import REPORT_KEY, Offer, read_offer
from epd_router.encodings import Media
from epd_router.handoffs.delivery import Delivery
from epd_router.media.parts import Json, Part
from epd_router.placement import Lineup
from epd_router.pods import Engine


class Pulls(Delivery):
    def __init__(self, media: Media, lineup: Lineup, release: Callable[[Offer], None]) -> None:
        super().__init__(media)
        self._fingerprint = lineup.server.fingerprint
        self._release = release

    def suits(self, lineup: Lineup) -> bool:
        return lineup.server.fingerprint == self._fingerprint

    def for_encoder(self, part: Part) -> Json:
        return {}

    def is_handed_over(self, entry: object) -> bool:
        return read_offer(entry) is not None

    def for_consumer(self, engine: Engine, *, report: bool) -> Json:
        entries = self._media.entries()
        return {**entries, REPORT_KEY: True} if entries and report else entries

    def is_needed_by(self, engine: Engine) -> bool:
        return self._media.by_metadata

    def release(self) -> None:
        """Only the router knows when no consumer is still to come."""
        for entry in self._media.entries().values():
            if offer := read_offer(entry):
                self._release(offer)
        self._media.encodings.clear()
