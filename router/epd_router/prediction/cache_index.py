"""A cache index guesses what one engine has cached, from what this router has sent it.

It evicts as vLLM does: what was used longest ago, and of one prompt its end first. So an index that has a start of a
prompt also has every shorter one.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable

from epd_router.prediction.prompt import Prompt

MAX_ENTRIES = 1 << 13


class CacheIndex:
    """This holds the most recently used keys, each with its size, up to the cache's size in tokens."""

    def __init__(self, capacity: int) -> None:
        self._room, self._fewest = capacity, min(1, capacity)
        self.sizes: OrderedDict[Hashable, int] = OrderedDict()

    def add(self, key: Hashable, tokens: int) -> None:
        sizes = self.sizes
        self._room += sizes.pop(key, 0) - tokens
        sizes[key] = tokens
        # vLLM makes its cache of embeddings large enough for any one item.
        while (self._room < 0 and len(sizes) > self._fewest) or len(sizes) > MAX_ENTRIES:
            self._room += sizes.popitem(last=False)[1]


class PrefixIndex(CacheIndex):
    """This stands for an engine's prefix cache."""

    def add_prompt(self, prompt: Prompt, response: int = 0) -> None:
        """Note a prompt, and the tokens of its response, with which a conversation's next prompt goes on."""
        hashes, ends = prompt.hashes, prompt.ends
        if response and hashes:
            self.add(~hashes[-1], response)
        for index in reversed(range(len(hashes))):
            self.add(hashes[index], ends[index] - ends[index - 1] if index else ends[0])

    def depth(self, prompt: Prompt) -> int:
        """Return how many of the prompt's hashes are here."""
        hashes, sizes = prompt.hashes, self.sizes
        if not hashes or hashes[0] not in sizes:
            return 0
        return bisect_left(hashes, True, lo=1, key=lambda each: each not in sizes)

    def tokens(self, prompt: Prompt, depth: int) -> int:
        """Return the cached tokens of a prompt with this depth. An engine always computes the last one."""
        if not depth:
            return 0
        return min(prompt.tokens - 1, prompt.ends[depth - 1] + self.sizes.get(~prompt.hashes[depth - 1], 0))
