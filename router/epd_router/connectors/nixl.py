"""With vLLM's NixlConnector, decode reads the KV pages from prefill's memory and tells it when it is done."""

from contextlib import suppress

import msgspec

from epd_router.api.request import CHAT_PATH, Call
from epd_router.api.request_json import Json
from epd_router.api.response_formats import KV_PARAMS
from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure
from epd_router.state.endpoints import EndpointRegistry

# Without these, NixlConnector fails an assertion and takes its engine down.
NIXL_FIELDS = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port", "remote_block_ids")
MAX_MESSENGERS = 3
_NO_SUCH_MODEL = "epd-router is releasing KV pages"


async def free_pages(kv_params: Json, decode: Engine, endpoints: EndpointRegistry, client: EngineClient) -> None:
    """Have a decode engine tell prefill to free the pages, as no one else can. vLLM does so as it refuses a request."""
    body = {"model": _NO_SUCH_MODEL, "messages": [{"role": "user", "content": ""}], KV_PARAMS: kv_params}
    pool = [one for one in endpoints.usable if (one.role, one.fingerprint) == ("decode", decode.fingerprint)]
    for engine in sorted(pool, key=lambda one: (one != decode, bool(one.rank)))[:MAX_MESSENGERS]:
        with suppress(EngineFailure):
            with suppress(ApiError):
                await client.call(engine, Call(CHAT_PATH, [msgspec.json.encode(body)]))
            return
    raise EngineFailure("no decode engine can be reached")
