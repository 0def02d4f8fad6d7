"""The work meter sums the work that requests bring, in tokens. The operator sizes pools to `spec.slo` by it.

A request counts in full when it arrives, so one that waits or is refused counts too. What caches save it is known only
once it has its engines, and is taken off then.
"""

from epd_connector.contracts.work import Workload
from epd_router.engine_client.engine import Engine
from epd_router.prediction.load import CONTEXT_OF_A_STREAM, LoadTracker
from epd_router.prediction.prompt import Prompt


class WorkMeter:
    """This has the sums in `total`, since the router started."""

    def __init__(self, tracker: LoadTracker) -> None:
        self._tracker, self.total = tracker, Workload()

    def add(self, prompt: Prompt) -> None:
        total, prefill, output = self.total, prompt.prefill_work(0), self._tracker.output_of(prompt)
        total.requests += 1
        total.encode += sum(item.encode_work for item in prompt.items)
        total.prefill += prefill
        total.prefill_squared += prefill**2
        total.output += output
        total.context += output * (self._tracker.context_of(prompt) + CONTEXT_OF_A_STREAM)
        total.kv += prompt.tokens
        total.embeddings += sum(item.tokens for item in prompt.items)

    def add_unsplit(self, seconds: float) -> None:
        self.total.requests += 1
        self.total.unsplit += seconds

    def discount(self, prompt: Prompt, cached: int, encode: float, reader: Engine, decode: Engine) -> None:
        """Leave only the prompt after `cached` tokens, so much for the tower, and what these two engines must fetch."""
        total, whole, left = self.total, prompt.prefill_work(0), prompt.prefill_work(cached)
        fetched, prefixes = self._tracker.of(reader).uncached(prompt.items, cached), self._tracker.of(decode).prefixes
        total.kv -= prefixes.tokens(prompt, prefixes.depth(prompt))
        total.embeddings -= sum(item.tokens for item in prompt.items) - sum(item.tokens for item in fetched)
        total.encode -= sum(item.encode_work for item in prompt.items) - encode
        total.prefill -= whole - left
        total.prefill_squared -= whole**2 - left**2
