"""Each pod that becomes ready is asked which models it serves and which weights it has loaded."""

import asyncio
import logging

import msgspec

from epd_connector.contracts.routes import LOADED_PATH, Loaded
from epd_router.engine_client.client import MODELS_PATH, EngineClient
from epd_router.engine_client.engine import Description, Engine
from epd_router.errors import EngineFailure
from epd_router.state.endpoints import EndpointRegistry

FIRST_TIMEOUT = 5.0
"""Requests that lack an engine wait for the first try, so it is short."""
TIMEOUT = 30.0
RETRY_AFTER = 1.0

log = logging.getLogger(__name__)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


async def describe_pods(endpoints: EndpointRegistry, client: EngineClient) -> None:
    """Run until cancelled, with one task for each pod that has yet to answer."""
    asking: dict[Engine, asyncio.Task[None]] = {}
    try:
        while True:
            waiting = set(endpoints.undescribed())
            for engine in asking.keys() - waiting:
                asking.pop(engine).cancel()
            for engine in waiting - asking.keys():
                asking[engine] = asyncio.create_task(_describe(endpoints, client, engine))
            await endpoints.changed.wait()
    finally:
        for task in asking.values():
            task.cancel()


async def _describe(endpoints: EndpointRegistry, client: EngineClient, engine: Engine) -> None:
    timeout = FIRST_TIMEOUT
    while engine in endpoints.undescribed():
        try:
            async with asyncio.timeout(timeout):
                endpoints.describe(engine, await _ask(client, engine))
        except (EngineFailure, TimeoutError, ValueError) as error:
            if engine.name not in endpoints.silent:
                why = str(error) or "timeout"
                log.warning("%s pod %s is not used until it says what it serves: %s", engine.role, engine.name, why)
                endpoints.mark_silent(engine)
            timeout = TIMEOUT
        await asyncio.sleep(RETRY_AFTER)


async def _ask(client: EngineClient, engine: Engine) -> Description:
    models = msgspec.json.decode(await client.get(engine, MODELS_PATH), type=_Models).data
    return Description(
        frozenset(model.id for model in models),
        next((model.max_model_len for model in models if model.max_model_len), None),
        msgspec.json.decode(await client.get(engine, LOADED_PATH), type=Loaded),
    )
