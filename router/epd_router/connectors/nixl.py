"""With vLLM's NixlConnector, decode reads the KV pages from prefill's memory and tells it when it is done."""

from contextlib import suppress

import msgspec

from epd_router.api.request import CHAT_PATH, Call
from epd_router.api.request_json import Json
from epd_router.api.response_formats import KV_PARAMS
from epd_router.connectors.background_tasks import BackgroundTasks
from epd_router.connectors.base import KVTransfer
from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure
from epd_router.state.endpoints import EndpointRegistry

# Without these, NixlConnector fails an assertion and takes its engine down.
NIXL_FIELDS = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port", "remote_block_ids")
MAX_MESSENGERS = 3
_NO_SUCH_MODEL = "epd-router is releasing KV pages"


class NixlKV(KVTransfer):
    """Only a decode engine can tell prefill to free these pages. vLLM does so when it refuses a request for them."""

    is_needed = True

    def __init__(
        self, kv_params: Json, decode: Engine, endpoints: EndpointRegistry, client: EngineClient, tasks: BackgroundTasks
    ) -> None:
        self.for_decode = kv_params
        self._decode, self._endpoints, self._client, self._tasks = decode, endpoints, client, tasks

    def release(self, *, may_be_reading: bool) -> None:
        # A read would not notice that its pages had been given to another request. Its engine frees them itself.
        if not may_be_reading:
            self._tasks.start(self._have_refused, "free a prefill engine's pages")

    async def _have_refused(self) -> None:
        body = {"model": _NO_SUCH_MODEL, "messages": [{"role": "user", "content": ""}], KV_PARAMS: self.for_decode}
        decode = self._decode
        pool = [one for one in self._endpoints.usable if (one.role, one.fingerprint) == ("decode", decode.fingerprint)]
        for engine in sorted(pool, key=lambda one: (one != decode, bool(one.rank)))[:MAX_MESSENGERS]:
            with suppress(EngineFailure):
                with suppress(ApiError):
                    await self._client.call(engine, Call(CHAT_PATH, [msgspec.json.encode(body)]))
                return
        raise EngineFailure("no decode engine can be reached")
