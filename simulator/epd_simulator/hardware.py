"""This says how long an engine's steps take, and how much it holds. All times are in milliseconds.

The tables were estimated by `aisimulate` (Apache-2.0) from its measured kernels for vLLM 0.24. A step is bound either
by reading the weights or by its matrix products, whichever takes longer. Attention and the vision tower add to that.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from statistics import linear_regression

ITEM_SIZES = (256, 400, 880, 2040, 4096)
PROMPT_SIZES = (512, 2048, 8192)
BATCH_SIZES = (1, 32, 128)
CONTEXT = 2048
_USABLE_MEMORY = 0.9 * 80 * 2**30 - 4 * 2**30
"""vLLM's share of one H100, less what activations and graphs take."""


@dataclass(frozen=True)
class Model:
    """This is one model on the accelerators of one engine."""

    name: str
    encode: tuple[float, ...]
    """For each of `ITEM_SIZES`."""
    prefill: tuple[float, ...]
    """For each of `PROMPT_SIZES`."""
    decode: tuple[float, ...]
    """A step of each of `BATCH_SIZES`, with `CONTEXT` tokens for each request."""
    kv_bytes: int
    embedding_bytes: int
    """These two are for one token."""
    weight_bytes: float
    gpus: int = 1
    """Of a prefill or decode engine. An encoder has one."""
    encode_on_one: tuple[float, ...] | None = None
    """An encoder's times, if they are not those of `encode`."""

    @property
    def kv_tokens(self) -> int:
        return int((self.gpus * _USABLE_MEMORY - self.weight_bytes) / self.kv_bytes)

    @cached_property
    def prefill_terms(self) -> tuple[float, float, float]:
        """Return the parabola through the table: a constant, a token's time, and that of attention over two tokens."""
        (x0, x1, x2), (y0, y1, y2) = PROMPT_SIZES, self.prefill
        square = ((y2 - y1) / (x2 - x1) - (y1 - y0) / (x1 - x0)) / (x2 - x0)
        linear = (y1 - y0) / (x1 - x0) - square * (x0 + x1)
        return y0 - linear * x0 - square * x0**2, linear, square

    @cached_property
    def decode_terms(self) -> tuple[float, float]:
        """Return the line that fits the table: the time to read the weights, and to read one token of context."""
        slope, intercept = linear_regression([size * CONTEXT for size in BATCH_SIZES], self.decode)
        return intercept, slope

    def step_time(self, tokens: int, attention: float, context: float) -> float:
        """Return the language model's time for a step.

        `attention` sums end² - start² over the prompts' chunks, and `context` the lengths of the requests that decode.
        """
        (constant, linear, square), (weights, reading) = self.prefill_terms, self.decode_terms
        return max(weights, constant + linear * tokens) + square * attention + reading * context

    def encode_time(self, tokens: int, *, on_encoder: bool = False) -> float:
        """Return the tower's time for one item, along the table's segments. The first and the last go on."""
        upper = min(max(1, bisect_left(ITEM_SIZES, tokens)), len(ITEM_SIZES) - 1)
        times = (on_encoder and self.encode_on_one) or self.encode
        (x0, x1), (y0, y1) = ITEM_SIZES[upper - 1 : upper + 1], times[upper - 1 : upper + 1]
        return y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)


QWEN3_VL_4B = Model(
    "Qwen3-VL-4B", (3.0, 3.7, 9.3, 26.9, 75.0), (8.1, 25.8, 122.8), (4.2, 7.4, 16.9), 147_456, 20_480, 8.9e9
)
QWEN3_VL_8B = Model(
    "Qwen3-VL-8B", (3.9, 4.8, 11.9, 37.0, 104.6), (12.0, 43.6, 202.5), (6.4, 10.2, 19.5), 147_456, 32_768, 17.5e9
)
QWEN3_VL_32B = Model(
    "Qwen3-VL-32B",
    (3.4, 4.5, 9.9, 24.4, 66.8),
    (28.4, 105.5, 474.3),
    (13.5, 17.6, 27.5),
    262_144,
    40_960,
    66.7e9,
    2,
    encode_on_one=QWEN3_VL_8B.encode,  # the two models have the same tower
)


@dataclass(frozen=True)
class Hardware:
    """This is all that the simulator assumes of the machines. The limits are vLLM's defaults on an H100."""

    model: Model
    gigabits: float = 100
    """A second, in each direction, for each accelerator."""
    media_time: float = 0.025
    """Of a CPU, for each token of an item, on an engine that is sent its bytes."""
    media_threads: int = 4
    call_time: float = 3
    """Of the API server and the hop to it, for each call."""
    step_tokens: int = 8192
    encoder_step_tokens: int = 16_384
    max_requests: int = 1024
    buffer_bytes: int = 16 << 30
    """`encoderCache.bufferSize`. It must hold the items of all requests in flight, as nothing here waits for room."""
    kv_tokens: int | None = None
    """Left out: what the model leaves of the memory."""
