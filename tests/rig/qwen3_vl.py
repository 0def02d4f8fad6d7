"""Qwen3-VL on H100s, with the fixed times on which routing is judged. They are in milliseconds.

The tables were estimated by `aisimulate` (Apache-2.0) from its measured kernels for vLLM 0.24. A step is bound either
by reading the weights or by its matrix products, whichever takes longer. Attention and the vision tower add to that.
"""

from statistics import linear_regression

from epd_simulator.hardware import Curve, Model

ITEM_SIZES = (256, 400, 880, 2040, 4096)
PROMPT_SIZES = (512, 2048, 8192)
BATCH_SIZES = (1, 32, 128)
CONTEXT = 2048
"""Of each request in those batches."""
_USABLE_MEMORY = 0.9 * 80 * 2**30 - 4 * 2**30
"""vLLM's share of one H100, less what activations and graphs take."""


def _model(name, encode, prefill, decode, kv_bytes, embedding_bytes, weight_bytes, gpus=1, on_encoder=None) -> Model:
    """Lay a parabola through the prompts' times, and a line through the batches'."""
    (x0, x1, x2), (y0, y1, y2) = PROMPT_SIZES, prefill
    square = ((y2 - y1) / (x2 - x1) - (y1 - y0) / (x1 - x0)) / (x2 - x0)
    linear = (y1 - y0) / (x1 - x0) - square * (x0 + x1)
    constant = y0 - linear * x0 - square * x0**2
    context, weights = linear_regression([size * CONTEXT for size in BATCH_SIZES], decode)
    step = Curve((0, (weights - constant) / linear, x2), (weights, weights, constant + linear * x2))
    kv_tokens, tower = int((gpus * _USABLE_MEMORY - weight_bytes) / kv_bytes), Curve(ITEM_SIZES, encode)
    return Model(name, step, square, context, tower, kv_tokens, kv_bytes, embedding_bytes, gpus, on_encoder=on_encoder)


QWEN3_VL_4B = _model(
    "Qwen3-VL-4B", (3.0, 3.7, 9.3, 26.9, 75.0), (8.1, 25.8, 122.8), (4.2, 7.4, 16.9), 147_456, 20_480, 8.9e9
)
QWEN3_VL_8B = _model(
    "Qwen3-VL-8B", (3.9, 4.8, 11.9, 37.0, 104.6), (12.0, 43.6, 202.5), (6.4, 10.2, 19.5), 147_456, 32_768, 17.5e9
)
QWEN3_VL_32B = _model(
    "Qwen3-VL-32B",
    (3.4, 4.5, 9.9, 24.4, 66.8),
    (28.4, 105.5, 474.3),
    (13.5, 17.6, 27.5),
    262_144,
    40_960,
    66.7e9,
    gpus=2,
    on_encoder=QWEN3_VL_8B.encode,  # the two models have the same tower
)
