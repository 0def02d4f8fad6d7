"""This says how long an engine's steps take, and how much it holds. All times are in milliseconds."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Curve:
    """This gives a time for each number of tokens, along straight segments. The first and the last go on."""

    sizes: tuple[float, ...]
    times: tuple[float, ...]

    def at(self, size: float) -> float:
        sizes, times = self.sizes, self.times
        upper = bisect_left(sizes, size, 1, len(sizes) - 1)
        start, time = sizes[upper - 1], times[upper - 1]
        return max(0.0, time + (times[upper] - time) * (size - start) / (sizes[upper] - start))

    def slower(self, factor: float) -> Self:
        return replace(self, times=tuple(factor * time for time in self.times))


@dataclass(frozen=True)
class Model:
    """This is one model on the accelerators of one prefill or decode engine."""

    name: str
    step: Curve
    """By all of a step's tokens: reading the weights, the matrix products and the ranks' exchanges."""
    attention: float
    """For each unit of end² - start² of a prompt's chunk."""
    context: float
    """For each token of KV cache that a step reads for the requests that decode."""
    encode: Curve
    """The tower's time for one item, by its tokens."""
    kv_tokens: int
    """What fits its KV cache."""
    kv_bytes: int
    embedding_bytes: int
    """These two are what one token adds to a transfer."""
    gpus: int = 1
    stream: float = 0.0
    """For each request that decodes in a step, whatever its length."""
    on_encoder: Curve | None = None
    """The tower's time on an encoder, which has one accelerator, if it is not that of `encode`."""

    def step_time(self, tokens: float, attention: float, context: float, streams: float = 0) -> float:
        """Return the language model's time for a step. `tokens` has one for each of the streams."""
        return self.step.at(tokens) + self.attention * attention + self.context * context + self.stream * streams

    def encode_time(self, tokens: int, *, on_encoder: bool = False) -> float:
        return ((on_encoder and self.on_encoder) or self.encode).at(tokens)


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
    """Left out: the model's."""
