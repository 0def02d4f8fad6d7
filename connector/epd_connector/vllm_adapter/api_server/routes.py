"""This module serves the routes of `contracts.engine_api` inside vLLM's API server."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from vllm import envs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMClientError
from vllm.renderers.chat_utils import MultiModalItemTracker

from epd_connector.contracts.routes import LOADED_PATH, DryRun, DryRunResult, Loaded
from epd_connector.vllm_adapter.engine import commit_of, loaded_weights


def note_what_is_loaded(state: Any) -> None:
    """Run as each API server starts, because a model's folder can change under a running engine."""
    model = state.vllm_config.model_config
    weights = loaded_weights(model)
    takes_any_name = envs.VLLM_SKIP_MODEL_NAME_VALIDATION or envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
    state.epd_loaded = Loaded(weights, commit_of(state.args.model, model.model, weights), takes_any_name)


async def respond(scope: Any, receive: Any, send: Any) -> None:
    state = scope["app"].state
    reply: msgspec.Struct
    if scope["path"] == LOADED_PATH:
        reply = state.epd_loaded
    else:
        dry_run = msgspec.json.decode(await Request(scope, receive).body(), type=DryRun)
        reply = DryRunResult(await _is_refused(state, dry_run))
    await Response(msgspec.json.encode(reply), media_type="application/json")(scope, receive, send)


async def _is_refused(state: Any, dry_run: DryRun) -> bool:
    """Run vLLM's own checks of the fields, the number of items, the chat template and the length of the text."""
    is_response, renderer = dry_run.path == "/v1/responses", state.online_renderer
    try:
        request = (ResponsesRequest if is_response else ChatCompletionRequest).model_validate(dry_run.request)
        _count_items(state, dry_run.items)
        rendered = await (renderer.render_responses if is_response else renderer.render_chat)(request)
        request.to_sampling_params(state.vllm_config.model_config.max_model_len, {})
    except (ValueError, VLLMClientError):
        return True
    return hasattr(rendered, "error")


def _count_items(state: Any, items: dict[str, int]) -> None:
    model = state.vllm_config.model_config
    tracker = MultiModalItemTracker(model)
    tracker.mm_processor = state.engine_client.renderer.get_mm_processor()
    for modality, count in items.items():
        # With a limit of 0 an engine has no tower, and still takes any number of embeddings.
        if model.multimodal_config.get_limit_per_prompt(modality):
            for _ in range(count):
                tracker.add(modality, None)
