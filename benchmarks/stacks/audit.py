"""A stack that silently recomputes still answers, so its figures count only if its engines did their own parts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks.stacks.servers import OURS, Stack
from rig.asking import Endpoint
from rig.engine import count_forwards

SHARE_FROM_PREFILL = 0.95
"""Of the prompts' tokens. Decode runs the last one itself."""


def _counts(stack: Stack) -> Sequence[float]:
    def on_decode(name: str) -> float:
        return sum(Endpoint(url).metric(name) for url in stack.decoders)

    return (
        on_decode("vllm:external_prefix_cache_queries_total"),
        on_decode("vllm:external_prefix_cache_hits_total"),
        count_forwards(stack.consumers_log()).vision,  # only the rig's engines log these
        Endpoint(stack.url).metric("epd_router_fallbacks_total") if stack.name == OURS else 0,
    )


@contextmanager
def audited(stack: Stack) -> Iterator[None]:
    before = _counts(stack)
    yield
    tokens, moved, encodings, fallbacks = (late - early for early, late in zip(before, _counts(stack), strict=True))
    if stack.decoders and not moved > SHARE_FROM_PREFILL * tokens:
        raise RuntimeError(f"{stack.name}: decode got the KV cache of only {moved:g} of {tokens:g} tokens")
    if encodings or fallbacks:
        raise RuntimeError(f"{stack.name}: consumers encoded {encodings:g} times, with {fallbacks:g} fallbacks")
