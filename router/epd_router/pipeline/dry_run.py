"""Finds a request that its engine will refuse, before other engines have worked on it.

Such a request goes whole to one engine, which words the refusal as a plain server does. So a mistake here can cost the
split, and never the answer.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec

from epd_connector.contracts.engine_api import DRY_RUN_PATH, DryRun, DryRunResult
from epd_router.api.parts import Part
from epd_router.api.request import Call, InferenceRequest
from epd_router.engine_client.client import EngineClient
from epd_router.engine_client.engine import Engine
from epd_router.errors import ApiError, EngineFailure


def is_plainly_refused(prompt: InferenceRequest, engine: Engine) -> bool:
    """Tell it from the engine's description alone: an unknown model, or an output limit past its context."""
    described, limit = engine.description, prompt.output_limit
    is_too_long = bool(limit and described.max_model_len and limit > described.max_model_len)
    return is_too_long or not described.serves(prompt.model)


def is_worth_a_dry_run(parts: Sequence[Part]) -> bool:
    """Encoding one image in vain costs little more than the call that would have prevented it."""
    return len(parts) > 1 or any(part.modality != "image" for part in parts)


async def fails_dry_run(client: EngineClient, prompt: InferenceRequest, engine: Engine) -> bool:
    """Have the engine validate the request without its media. If it cannot tell, the request goes on."""
    dry_run = DryRun(prompt.path, prompt.without_media(), Counter(part.modality for part in prompt.parts))
    try:
        reply = await client.ask(engine, Call(DRY_RUN_PATH, prompt.strings.pieces(dry_run)))
        return msgspec.json.decode(reply.for_client(), type=DryRunResult).refused
    except (ApiError, EngineFailure, ValueError):
        return False
