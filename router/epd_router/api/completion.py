"""Completions: a text or tokens, or several of either."""

from collections.abc import Iterator

from epd_router.api.base import Prompt
from epd_router.media.parts import embeddings_refused
from epd_router.request_json import Json, Strings

_TOKENS_A_STEP = 64
_TOKENS_COMPARED = 4096


class Completion(Prompt):
    def __init__(self, path: str, fields: Json, strings: Strings) -> None:
        super().__init__(path, fields, strings)
        if fields.get("prompt_embeds") is not None:
            raise embeddings_refused()

    @property
    def indivisible(self) -> bool:
        prompt = self.fields.get("prompt")
        is_several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
        return is_several or super().indivisible

    def contents(self) -> Iterator[object]:
        prompt = self.fields.get("prompt")
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if not isinstance(prompt, list):
            return iter([prompt])
        starts = range(0, min(len(prompt), _TOKENS_COMPARED), _TOKENS_A_STEP)
        return (str(prompt[start : start + _TOKENS_A_STEP]) for start in starts)
