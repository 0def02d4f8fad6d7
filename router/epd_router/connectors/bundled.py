"""The bundled encoder connector: an encoder offers an item under a lease, and any engine may pull it."""

from collections.abc import Sequence

import msgspec

from epd_connector.contracts.handoff import MAX_PEERS_ASKED, PEERS_KEY, REPORT_KEY, read_offer
from epd_connector.contracts.router_config import Config
from epd_router.api.parts import Part
from epd_router.api.request import Call
from epd_router.api.request_json import Json
from epd_router.connectors.delivery import Delivery
from epd_router.connectors.leases import Release
from epd_router.engine_client.engine import Engine
from epd_router.scheduling.lineups import Lineup
from epd_router.state.encodings import NO_LEASE, Media


class Pulls(Delivery):
    serves_any_engine = True

    def __init__(self, media: Media, lineup: Lineup, config: Config, release: Release) -> None:
        super().__init__(media)
        self._fingerprint, self._key = lineup.server.fingerprint, lineup.server.key
        self._config, self._release = config, release

    def suits(self, lineup: Lineup) -> bool:
        return lineup.server.fingerprint == self._fingerprint

    def for_encoder(self, part: Part, others: Sequence[Engine]) -> Json:
        peers = [other.peer for other in others if other.peer][:MAX_PEERS_ASKED]
        return {PEERS_KEY: msgspec.to_builtins(peers)} if peers and self._config.cross_encoder_cache else {}

    def _is_handed_over(self, entry: object) -> bool:
        return read_offer(entry) is not None

    def for_consumer(self, engine: Engine) -> Json:
        entries = self._media.entries()
        may_receive = entries or (self._config.shared_storage and "encode" in engine.stages and self._media.unencoded())
        return {**entries, REPORT_KEY: True} if may_receive else entries

    def is_needed_by(self, engine: Engine) -> bool:
        return self._media.by_metadata

    def release(self) -> None:
        """Only the router knows when no consumer is still to come."""
        self._give_back(self._media.entries())
        self._media.encodings.clear()

    def with_late_release(self, call: Call) -> Call:
        return call._replace(on_late_response=lambda late: self._give_back(late.ec_params))

    def _give_back(self, entries: Json) -> None:
        for entry in entries.values():
            if (offer := read_offer(entry)) and offer.lease != NO_LEASE:
                self._release(self._key, offer)
