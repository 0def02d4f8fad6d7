"""This module makes vLLM take a journal's tokens for output that it has generated itself.

They go through the request's own detokenizer, which then holds back the same half characters and the same starts of
stop strings. The serving layer gets the outputs of that while the engine core computes the prompt and the tokens again.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from vllm import envs
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists

from epd_connector.vllm_adapter import plugin
from epd_connector.vllm_adapter.api_server.journal import REPLAYED_AT_ONCE, Recorder, recorder


def enable_replay(engine_client: Any) -> bool:
    """Return whether this engine can continue streams. `VLLM_PLUGINS` can keep the core from doing its part."""
    # vLLM's log of responses reads ahead of the events, so that marks would have tokens which no client has had.
    if not plugin.is_registered or engine_client.model_config.is_diffusion or envs.VLLM_DEBUG_LOG_API_SERVER_RESPONSE:
        return False
    core = engine_client.engine_core
    core.add_request_async = partial(_add_request, engine_client, core.add_request_async)
    return True


async def _add_request(engine_client: Any, add_to_core: Any, request: Any) -> None:
    if (own := recorder.get()) and own.outputs and not request.abort_immediately:
        processor = engine_client.output_processor
        try:
            plugin.start_with(request.sampling_params, _validated(own, request, engine_client.model_config))
            # vLLM's cache takes the items for sent, so a request that overtook this one would lack them.
            await _replay(own, processor.request_states[request.request_id], may_yield=not request.mm_features)
        except BaseException as error:
            processor.abort_requests([request.request_id], internal=True)  # vLLM has no handle on it yet
            items = [item.mm_hash or item.identifier for item in request.mm_features or ()]
            engine_client.renderer.queue_mm_cache_invalidations(items)
            if isinstance(error, ValueError):
                own.diverge(str(error))
            raise
    await add_to_core(request)


def _validated(own: Recorder, request: Any, model: Any) -> list[int]:
    """Return the journal's tokens. An unknown one, or one too many, would kill the engine core."""
    tokens, params = [token for output in own.outputs for token in output], request.sampling_params
    room = min(params.max_tokens, model.max_model_len - len(request.prompt_token_ids))
    if not 0 < len(tokens) < room or min(tokens) < 0 or max(tokens) >= model.get_vocab_size():
        raise ValueError("its tokens do not fit the model or the request")
    if params.prompt_logprobs is not None:
        raise ValueError("it has log-probabilities of the prompt")
    return tokens


async def _replay(own: Recorder, state: Any, *, may_yield: bool) -> None:
    state.num_cached_tokens, state.num_cache_creation_tokens = own.cached
    state.remote_prefill_cached_tokens = None
    backlog: deque[Any] = deque()
    for count, tokens in enumerate(own.outputs, 1):
        if state.detokenizer.update(tokens, False):
            raise ValueError("its text has a stop string")
        if tokens and state.logprobs_processor.num_logprobs is not None:
            state.logprobs_processor.update_from_output(_with_blank_logprobs(tokens))
        backlog.append(state.make_request_output(tokens, None, None, None))
        if may_yield and not count % REPLAYED_AT_ONCE:
            await asyncio.sleep(0)
    queue = state.queue

    def next_of_the_backlog() -> Any:
        if len(backlog) == 1:
            del queue.get_nowait
        return backlog.popleft()

    queue.get_nowait = next_of_the_backlog  # `put` would join them into one


def _with_blank_logprobs(tokens: list[int]) -> Any:
    """No client sees these. Later tokens' texts and offsets are worked out from the tokens that they list."""
    rows = LogprobsLists(np.array(tokens)[:, None], np.zeros((len(tokens), 1)), np.ones(len(tokens), dtype=int))
    return EngineCoreOutput("", tokens, new_logprobs=rows)
