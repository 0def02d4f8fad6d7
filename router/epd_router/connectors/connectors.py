"""Picks the protocol for each hand-off."""

from dataclasses import dataclass
from functools import partial

from epd_connector.contracts.handoff import read_ticket
from epd_connector.contracts.router_config import Config
from epd_router.api.request import Call
from epd_router.api.request_json import Json
from epd_router.connectors.background_tasks import BackgroundTasks
from epd_router.connectors.bundled import Pulls
from epd_router.connectors.delivery import Delivery
from epd_router.connectors.leases import Release
from epd_router.connectors.mooncake import Pushes
from epd_router.connectors.pages import NIXL_FIELDS, LeasedPages, NixlPages, Pages
from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import EngineFailure
from epd_router.scheduling.lineups import Lineup
from epd_router.state.encodings import Media
from epd_router.state.endpoints import EndpointRegistry

MAX_MESSENGERS = 3


@dataclass(frozen=True)
class Connectors:
    config: Config
    endpoints: EndpointRegistry
    client: EngineClient
    errands: BackgroundTasks
    release: Release

    def delivery(self, media: Media, lineup: Lineup) -> Delivery:
        pulls = any(encoder.peer for encoder in lineup.encoders)
        if lineup.reader.inbox or (lineup.reader.has_mooncake and not pulls):
            return Pushes(media, lineup, self.errands)
        return Pulls(media, lineup, self.config, self.release)

    def with_late_release(self, call: Call, decode: Engine) -> Call:
        """The call, set to give back the pages of an answer that comes too late."""
        return call._replace(
            on_late_response=lambda late: self.pages(late.kv_params, decode).release(may_be_reading=False)
        )

    def pages(self, kv_params: Json, decode: Engine) -> Pages:
        """Read a prefill engine's answer. `decode` has the same key."""
        if kv_params.get("do_remote_prefill"):
            if ticket := read_ticket(kv_params):
                return LeasedPages(kv_params, ticket, partial(self.release, decode.key))
            if all(kv_params.get(name) for name in NIXL_FIELDS):
                return NixlPages(kv_params, partial(self._peers_of, decode), self.client, self.errands)
        raise EngineFailure("no_handoff")

    def _peers_of(self, decode: Engine) -> list[Engine]:
        pool = [
            one for one in self.endpoints.engines() if (one.role, one.fingerprint) == ("decode", decode.fingerprint)
        ]
        return sorted(pool, key=lambda one: (one != decode, bool(one.rank)))[:MAX_MESSENGERS]
