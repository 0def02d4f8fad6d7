"""The KV pages that a prefill engine holds for one request, under the bundled connector or vLLM's NixlConnector."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import msgspec

from epd_connector.contracts.handoff import REPORT_KEY, Ticket
from epd_router.api.request import CHAT_PATH, Call
from epd_router.api.request_json import Json
from epd_router.api.response_formats import KV_PARAMS
from epd_router.connectors.background_tasks import BackgroundTasks
from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure

HOLD_PAGES: Json = {"do_remote_decode": True}
"""The `kv_transfer_params` for a prefill engine."""
# Without these, NixlConnector fails an assertion and takes its engine down.
NIXL_FIELDS = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port", "remote_block_ids")
_NO_SUCH_MODEL = "epd-router is releasing KV pages"


class Pages(ABC):
    are_needed: bool
    """Whether decode fails the request if they do not arrive."""

    def __init__(self, kv_params: Json) -> None:
        # Passed on whole: vLLM adds prefill's own cache hits, which decode reports in place of the transferred tokens.
        self._params = kv_params

    @abstractmethod
    def for_decode(self) -> Json: ...

    @abstractmethod
    def release(self, *, may_be_reading: bool) -> None:
        """Give them back, as decode has not answered from them and now will not."""


class LeasedPages(Pages):
    are_needed = False

    def __init__(self, kv_params: Json, ticket: Ticket, release: Callable[[Ticket], None]) -> None:
        super().__init__(kv_params)
        self._ticket = ticket
        self._release = release

    def for_decode(self) -> Json:
        return {**self._params, REPORT_KEY: True}

    def release(self, *, may_be_reading: bool) -> None:
        self._release(self._ticket)


class NixlPages(Pages):
    """Only a decode engine can tell prefill to free these. vLLM has it do so when it refuses a request for them."""

    are_needed = True

    def __init__(
        self, kv_params: Json, messengers: Callable[[], list[Engine]], client: EngineClient, errands: BackgroundTasks
    ) -> None:
        super().__init__(kv_params)
        self._messengers = messengers
        self._client = client
        self._errands = errands

    def for_decode(self) -> Json:
        return self._params

    def release(self, *, may_be_reading: bool) -> None:
        # A read would not notice that its pages had been given to another request. Its engine frees them itself.
        if not may_be_reading:
            self._errands.start(self._have_refused, "free a prefill engine's pages")

    async def _have_refused(self) -> None:
        body = {"model": _NO_SUCH_MODEL, "messages": [{"role": "user", "content": ""}], KV_PARAMS: self._params}
        for engine in self._messengers():
            with suppress(EngineFailure):
                with suppress(ApiError):
                    await self._client.ask(engine, Call(CHAT_PATH, [msgspec.json.encode(body)]))
                return
        raise EngineFailure("no decode engine can be reached")
