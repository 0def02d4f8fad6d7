"""Plain values for tests of the pure scheduler: engines, prompts, and a load to which work can be added."""

import itertools

from epd_connector.contracts.routes import Loaded
from epd_router.engine_client.engine import Description, Engine
from epd_router.prediction.load import LoadTracker
from epd_router.prediction.prompt import Prompt, PromptItem

STAGES = frozenset({"encode", "prefill", "decode"})
_numbers = itertools.count(1)


def engine(name, fingerprint="old", model="qwen", **loaded):
    description = Description(frozenset({model}), 100_000, Loaded(**loaded))
    role = name.rstrip("0123456789")
    return Engine(name, role, fingerprint, "::1", 1, None, STAGES, False, 0, None, description=description)


E, E2, P, P2, D, D2, D3 = map(engine, ["encoder", "encoder2", "prefill", "prefill2", "decode", "decode2", "decode3"])
NEW = engine("decode4", "new")


def prompt(text=500, *images, after=None, **fields):
    """Return a new prompt of so many tokens of text, behind these images. It goes on from the prompt `after`."""
    before = after or Prompt(0)
    ends = itertools.accumulate(images, initial=before.tokens)
    items = [
        PromptItem(f"item {next(_numbers)}", "image", size, start + size)
        for size, start in zip(images, ends, strict=False)
    ]
    tokens = before.tokens + sum(images) + text
    return Prompt(tokens, [*before.hashes, next(_numbers)], [*before.ends, tokens], [*before.items, *items], **fields)


class Tracker(LoadTracker):
    """All its work is added at the time 0, and teaches it no speed."""

    def __init__(self):
        super().__init__()
        self.speeds.learn = lambda *_: None

    def with_streams(self, engine, count, tokens=500):
        for _ in range(count):
            self.book(engine, prompt(tokens), -1e5).first_token(-1e5)
        return self

    def with_prompts(self, engine, *sizes):
        for tokens in sizes:
            self.book(engine, prompt(tokens), 0, responds=False)
        return self

    def having_served(self, engine, asked, output=100):
        self.book(engine, asked, -1e5).end(-1e5, output)
        return self
