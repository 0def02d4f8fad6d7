"""A prompt is described to the scheduler by its sizes in tokens, and by hashes of its starts."""

from collections.abc import Sequence

from msgspec import Struct

# At these lengths, attention doubles the time that each token takes.
_LONG_ITEM = 4096
_LONG_PROMPT = 32_768
_ITEMS_PREPARED_AT_ONCE = 4


class PromptItem(Struct, frozen=True, array_like=True):
    """This is one image, video or audio clip, at the first place where the prompt shows it."""

    id: str
    modality: str
    tokens: int
    end: int
    """How many of the prompt's tokens lie before its end."""

    @property
    def encode_work(self) -> float:
        return self.tokens * (1 + self.tokens / _LONG_ITEM)


class Prompt(Struct, frozen=True, array_like=True):
    """The router has no tokenizer, so all these sizes are estimates."""

    tokens: int = 1
    hashes: Sequence[int] = ()
    """Each covers the prompt from its start, and goes further than the one before."""
    ends: Sequence[int] = ()
    """How many tokens each hash covers."""
    items: Sequence[PromptItem] = ()
    output_limit: int | None = None
    priority: int = 0
    """Its tenant's."""

    def prefill_work(self, cached: int) -> float:
        return (self.tokens - cached) * (1 + (self.tokens + cached) / _LONG_PROMPT)


def media_work(items: Sequence[PromptItem]) -> float:
    """Return the tokens that a call waits for while the CPU prepares these items side by side."""
    sizes = [item.tokens for item in items]
    return max(*sizes, sum(sizes) / _ITEMS_PREPARED_AT_ONCE) if sizes else 0.0
