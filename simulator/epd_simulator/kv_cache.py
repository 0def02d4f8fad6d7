"""This is an engine's KV cache with prefix caching, counted in tokens.

A prompt is a chain of runs, each under a hash. Requests share the runs that they have in common. A run that no request
uses stays cached until its room is needed, and those freed longest ago go first, a prompt's end before its start.
"""

from collections import OrderedDict

from epd_router.prediction.prompt import Prompt


class KVCache:
    """This has `free` tokens that no request uses, some of which hold cached runs."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, int] = OrderedDict()
        self._unused_tokens = 0

    def allocate(self, prompt: Prompt, more: int) -> int | None:
        """Take room for a prompt and so many more tokens. Return how many were cached, or None if there is no room."""
        users, unused = self._users, self._unused
        cached = shared = 0
        for key, end in zip(prompt.hashes, prompt.ends, strict=True):
            if key in users:
                shared += end - cached
            elif key not in unused:
                break
            cached = end
        if prompt.tokens + more - shared > self.free:
            return None
        start = 0
        for key, end in zip(prompt.hashes, prompt.ends, strict=True):
            if key in users:
                users[key] += 1
            else:
                users[key] = 1
                self._unused_tokens -= unused.pop(key, 0)
                self.free -= end - start
            start = end
        self.grow(prompt.tokens - start + more)
        return min(cached, prompt.tokens - 1)

    def grow(self, tokens: int) -> None:
        """Take room for tokens that only one request has. `free` may fall below zero, and the engine then preempts."""
        self.free -= tokens
        unused = self._unused
        while self._unused_tokens > self.free and unused:
            self._unused_tokens -= unused.popitem(last=False)[1]

    def release(self, prompt: Prompt, more: int, response_hash: int = 0) -> None:
        """Give back what `allocate` and `grow` took. With a hash, the tokens after the prompt stay cached too."""
        users, unused, hashes, ends = self._users, self._unused, prompt.hashes, prompt.ends
        self.free += more + prompt.tokens - (ends[-1] if ends else 0)
        if response_hash and response_hash not in users and response_hash not in unused:
            unused[response_hash] = more
            self._unused_tokens += more
        for index in reversed(range(len(hashes))):
            if left := users.pop(key := hashes[index]) - 1:
                users[key] = left
            else:
                unused[key] = size = ends[index] - (ends[index - 1] if index else 0)
                self._unused_tokens += size
                self.free += size
