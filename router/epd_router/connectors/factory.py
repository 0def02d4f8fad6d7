"""The connector of each transfer is chosen here, by the pods that take part, as these can differ during a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass

from epd_connector.contracts.handoff import read_ticket
from epd_connector.contracts.router_config import Config
from epd_router.api.request_json import Json
from epd_router.connectors.background_tasks import BackgroundTasks
from epd_router.connectors.base import EmbeddingTransfer, KVTransfer
from epd_router.connectors.bundled import BundledEmbeddings, BundledKV, Release
from epd_router.connectors.mooncake import MooncakeEmbeddings
from epd_router.connectors.nixl import NIXL_FIELDS, NixlKV
from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import EngineFailure
from epd_router.state.encodings import Media
from epd_router.state.endpoints import EndpointRegistry


@dataclass(frozen=True)
class ConnectorFactory:
    """This makes a request's transfers."""

    _config: Config
    _endpoints: EndpointRegistry
    _client: EngineClient
    _tasks: BackgroundTasks
    _release: Release

    def embeddings(self, media: Media, encoders: Sequence[Engine], consumer: Engine) -> EmbeddingTransfer:
        """Begin a transfer to the engine that will compute the prompt."""
        if consumer.inbox or (consumer.has_mooncake and not any(encoder.peer for encoder in encoders)):
            return MooncakeEmbeddings(media, consumer, self._tasks)
        return BundledEmbeddings(media, consumer, self._config, self._release)

    def kv(self, kv_params: Json, decode: Engine) -> KVTransfer:
        """Read a prefill engine's `kv_transfer_params`, or raise EngineFailure. `decode` has the same key."""
        if kv_params.get("do_remote_prefill"):
            if ticket := read_ticket(kv_params):
                return BundledKV(kv_params, ticket, decode.key, self._release)
            if all(kv_params.get(name) for name in NIXL_FIELDS):
                return NixlKV(kv_params, decode, self._endpoints, self._client, self._tasks)
        raise EngineFailure("no_handoff")
