"""This estimates the simulator's `Model` for a shape on a card. All times are in milliseconds.

It adds up the kernels of one rank. What depends only on a step's tokens is sampled into a curve. Attention over a
prompt, reading the KV cache and updating a recurrent state each become one coefficient.
"""

from math import ceil

from epd_simulator.estimates import memory
from epd_simulator.estimates.blocks import Attention, Block, Experts, LatentAttention, Mlp, Recurrence
from epd_simulator.estimates.cards import Card
from epd_simulator.estimates.kernels import Kernels
from epd_simulator.estimates.shape import TYPICAL_LENGTH, Shape
from epd_simulator.estimates.tower import Tower
from epd_simulator.hardware import Curve, Model

_STEP_SIZES = tuple(2**power for power in range(15))
_ITEM_SIZES = tuple(round(2 ** (power / 2)) for power in range(10, 31))
"""These lie closer, because a tower's time grows with the square of an item's size."""
_NO_TOWER = Curve((0, 1), (0, 0))
_HEAD_ALIGNMENT = 16
"""Attention kernels pad a head to a multiple of this."""


def estimate(
    shape: Shape, card: Card, tensor: int, *, encoder_card: Card | None = None, memory_utilization: float | None = None
) -> Model:
    """Return the model on an engine of `tensor` cards. An encoder has one card, by default of the same kind."""
    plain = shape.precisions.plain
    kernels = Kernels(card, tensor, plain)
    utilization = memory.DEFAULT_UTILIZATION if memory_utilization is None else memory_utilization
    attention, context, stream = _coefficients(shape, kernels)
    return Model(
        name=shape.name,
        step=Curve(_STEP_SIZES, tuple(_step(shape, kernels, tokens) for tokens in _STEP_SIZES)),
        attention=attention,
        context=context,
        encode=_encode(shape, Kernels(card, shape.tower_ranks(tensor), plain)),
        kv_tokens=memory.kv_tokens(shape, card, tensor, utilization),
        kv_bytes=ceil(tensor * memory.token_bytes(shape, tensor)),
        embedding_bytes=int(shape.hidden * (shape.tower.outputs if shape.tower else 1) * plain.bits / 8),
        gpus=tensor,
        stream=stream,
        on_encoder=_encode(shape, Kernels(encoder_card or card, 1, plain)),
    )


def _step(shape: Shape, kernels: Kernels, tokens: int) -> float:
    hidden, tensor = shape.hidden, kernels.tensor
    around = kernels.elementwise(4 * tokens * hidden) + kernels.all_reduce(tokens * hidden)
    time = kernels.products(1, [(hidden, shape.vocabulary / tensor)], kernels.plain)
    for block, count in shape.blocks:
        products = kernels.products(tokens, block.matrices(hidden, tensor), shape.precision(block))
        time += count * (around + products + _other_kernels(shape, kernels, block, tokens))
    return time


def _other_kernels(shape: Shape, kernels: Kernels, block: Block, tokens: int) -> float:
    """Return the time of what a block does beside multiplying by its `matrices`."""
    fitted = kernels.card.efficiency
    numbers = tokens * sum(outputs for _, outputs in block.matrices(shape.hidden, kernels.tensor)[:-1])
    match block:
        case Mlp():
            return kernels.elementwise(1.5 * numbers)
        case Experts():
            router = kernels.products(tokens, [(shape.hidden, block.count)], kernels.plain)
            return router + kernels.experts(tokens, block, shape.hidden, shape.precisions.experts)
        case Recurrence():
            return kernels.elementwise(2 * numbers) + kernels.elementwise(fitted.scan_passes * numbers)
        case LatentAttention():
            return kernels.fixed(fitted.latent_us) + kernels.elementwise(4 * numbers)
        case Attention():
            pairs = tokens * _short_window(block)
            windowed = kernels.compute(pairs * block.pair_flops(kernels.tensor), fitted.attention)
            return kernels.fixed(fitted.attention_us) + kernels.elementwise(4 * numbers) + windowed


def _short_window(block: Attention | LatentAttention) -> int:
    """Return a window that a typical request fills, so that it costs the same at any length. Otherwise return 0."""
    return block.window if block.window and block.window < TYPICAL_LENGTH else 0


def _coefficients(shape: Shape, kernels: Kernels) -> tuple[float, float, float]:
    """Return `Model.attention`, `Model.context` and `Model.stream`."""
    fitted, tensor = kernels.card.efficiency, kernels.tensor
    attention = context = stream = 0.0
    for block, count in shape.blocks:
        if isinstance(block, Recurrence):
            stream += count * kernels.move(2 * block.state_bytes / tensor, fitted.memory)
        elif isinstance(block, Attention | LatentAttention):
            reading = count * kernels.move(block.cached(tensor) * shape.precisions.cache_bytes, fitted.cache)
            if window := _short_window(block):
                stream += window * reading
            else:
                context += reading
                attention += count * kernels.compute(block.pair_flops(tensor) / 2, fitted.attention)  # it is causal
    return attention, context, stream


def _encode(shape: Shape, kernels: Kernels) -> Curve:
    if (tower := shape.tower) is None:
        return _NO_TOWER
    return Curve(_ITEM_SIZES, tuple(_item(tower, shape.hidden, kernels, tokens) for tokens in _ITEM_SIZES))


def _item(tower: Tower, language_hidden: int, kernels: Kernels, tokens: int) -> float:
    fitted, tensor, patches = kernels.card.efficiency, kernels.tensor, tokens * tower.patches
    numbers = patches * tower.hidden
    layer = (
        kernels.products(patches, tower.matrices(tensor), kernels.plain)
        + 2 * (kernels.elementwise(4 * numbers) + kernels.all_reduce(numbers))
        + kernels.elementwise(12 * numbers / tensor)  # the rotary embedding
        + kernels.elementwise((2 + tower.mlp.has_gate) * patches * tower.mlp.width / tensor)
        + kernels.fixed(fitted.attention_us)
    )
    keys = tower.global_layers * patches + (tower.layers - tower.global_layers) * min(patches, tower.window)
    head_size = ceil(tower.hidden / tower.heads / _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT
    attention = kernels.compute(4 * patches * keys * tower.heads * head_size / tensor, fitted.tower_attention)
    projector = kernels.products(tokens, tower.projector(language_hidden, tensor), kernels.plain)
    return tower.layers * layer + attention + projector
