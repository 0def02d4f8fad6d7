"""This says how much of a model's KV cache fits on a card."""

from epd_simulator.estimates.blocks import Attention, LatentAttention, Recurrence
from epd_simulator.estimates.cards import Card
from epd_simulator.estimates.shape import TYPICAL_LENGTH, Shape

DEFAULT_UTILIZATION = 0.92
"""vLLM's `--gpu-memory-utilization`. Where its extensible KV cache works it takes up to 1, so this errs low."""
_RUNTIME_BYTES = 1.5 * 2**30
"""An assumption, for the driver's context, the graphs and the ranks' buffers."""
_LOGIT_BYTES = 16
"""The sampler holds about four copies of the logits in 32 bits."""


def token_bytes(shape: Shape, tensor: int) -> float:
    """Return what one token adds to the cache of one rank."""
    size = 0.0
    for block, count in shape.blocks:
        if isinstance(block, Attention | LatentAttention):
            kept = min(1, (block.window or TYPICAL_LENGTH) / TYPICAL_LENGTH)
            size += count * kept * block.cached(tensor) * shape.precisions.cache_bytes
        elif isinstance(block, Recurrence):
            size += count * block.state_bytes / tensor / TYPICAL_LENGTH
    return size


def kv_tokens(shape: Shape, card: Card, tensor: int, utilization: float) -> int:
    """Return the tokens that fit beside the weights and a full step. It is 0 or less if there is no room."""
    widest = max(outputs for block, _ in shape.blocks for _, outputs in block.matrices(shape.hidden, tensor))
    activations = card.step_tokens * (4 * shape.hidden + 1.5 * widest) * shape.precisions.plain.bits / 8
    peak = max(activations, card.max_requests * shape.vocabulary * _LOGIT_BYTES)
    free = utilization * card.memory - shape.rank_bytes(tensor) - peak - _RUNTIME_BYTES
    return int(free / token_bytes(shape, tensor))
