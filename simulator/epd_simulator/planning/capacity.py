"""This estimates a layout's capacity from the mean request, in microseconds of CPU. Nothing queues in it.

The search starts from these estimates and sizes its trials by them. No figure that a plan prints is one of them, but
for the latency of a request that is alone.
"""

import math
from collections.abc import Sequence
from statistics import fmean, quantiles
from typing import NamedTuple, Self

from epd_connector.contracts.router_config import Slo
from epd_router.prediction.prompt import media_work
from epd_simulator.cluster import Layout
from epd_simulator.hardware import Hardware
from epd_simulator.workloads import Request

_OF_A_LIMIT = 0.9


class _Work(NamedTuple):
    tokens: float = 0
    attention: float = 0
    encode: float = 0
    on_encoder: float = 0
    output: float = 0
    context: float = 0
    """Summed over the steps of the response."""


class Capacity(NamedTuple):
    """These are the requests a second that one engine can take, in each role."""

    encoder: float
    prefill: float
    prefill_and_encode: float
    decode: float
    decode_and_prefill: float
    whole: float
    response: float
    """The seconds that a response lasts on a full engine."""
    prompt: float
    """The mean seconds that a prompt takes alone."""
    idle_ttft: float
    idle_tpot: float
    """Nine in ten requests would have these two alone, even if encoders took no time."""

    @classmethod
    def of(cls, hardware: Hardware, requests: Sequence[Request], slo: Slo) -> Self:
        works = _works(hardware, requests)
        mean, model = _Work(*map(fmean, zip(*works, strict=True))), hardware.model
        prompts = mean._replace(output=0, context=0)
        kinds = (
            prompts._replace(encode=0),
            prompts,
            _Work(output=mean.output, context=mean.context),
            mean._replace(encode=0),
            mean,
        )
        steps = [_fullest_step(hardware, work, slo) for work in kinds]
        prefill, prefill_and_encode, decode, decode_and_prefill, whole = (1000 * count / time for count, time in steps)
        alone = [model.step_time(work.tokens, work.attention, 0) for work in works]
        waits = [hardware.call_time + hardware.media_time * media_work(one.prompt.items) for one in requests]
        tpots = [model.step_time(1, 0, work.context / work.output, 1) for work in works]
        return cls(
            1000 * _OF_A_LIMIT / mean.on_encoder if mean.on_encoder else math.inf,
            prefill,
            prefill_and_encode,
            decode,
            decode_and_prefill,
            whole,
            mean.output * steps[2][1] / 1000,
            (fmean(alone) + mean.encode) / 1000,
            quantiles(map(sum, zip(alone, waits, strict=True)), n=10)[-1] / 1000,
            quantiles(tpots, n=10)[-1] / 1000,
        )

    def is_quick_enough(self, slo: Slo) -> bool:
        return self.idle_ttft <= (slo.ttft or math.inf) and self.idle_tpot <= (slo.tpot or math.inf)

    def rate(self, layout: Layout) -> float:
        """Return the requests a second at which a pool is full, if every request takes every stage."""
        encoders = layout.encoder * self.encoder if layout.encoder else math.inf
        if not layout.prefill:
            return min(encoders, layout.decode * (self.decode_and_prefill if layout.encoder else self.whole))
        prefills = layout.prefill * (self.prefill if layout.encoder else self.prefill_and_encode)
        return min(encoders, prefills, layout.decode * self.decode)


def _works(hardware: Hardware, requests: Sequence[Request]) -> list[_Work]:
    """Return what each request takes if no cache evicts."""
    seen, works, model = set[int](), list[_Work](), hardware.model
    for request in requests:
        prompt, output = request.prompt, request.output
        cached = max((end for key, end in zip(prompt.hashes, prompt.ends, strict=True) if key in seen), default=0)
        cached = min(cached, prompt.tokens - 1)
        seen.update(prompt.hashes)
        items = [item.tokens for item in prompt.items if item.end > cached]
        towers = [sum(model.encode_time(item, on_encoder=is_apart) for item in items) for is_apart in (False, True)]
        attention, context = prompt.tokens**2 - cached**2, output * (prompt.tokens + output / 2)
        works.append(_Work(prompt.tokens - cached, attention, towers[0], towers[1], output, context))
    return works


def _fullest_step(hardware: Hardware, work: _Work, slo: Slo) -> tuple[float, float]:
    """Return how many requests' work fits one step, and that step's time."""
    model = hardware.model

    def time(count: float) -> float:
        tokens, streams = count * (work.tokens + work.output), count * work.output
        return count * work.encode + model.step_time(tokens, count * work.attention, count * work.context, streams)

    low, high = 0.0, hardware.step_tokens / (work.tokens + work.output)
    if not work.output:
        return high, time(high)
    high = min(high, _OF_A_LIMIT * model.kv_tokens / work.context, _OF_A_LIMIT * hardware.max_requests / work.output)
    longest = max(_OF_A_LIMIT * 1000 * (slo.tpot or math.inf), 1.05 * time(1 / work.output))
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if time(middle) <= longest else (low, middle)
    return high, time(high)
