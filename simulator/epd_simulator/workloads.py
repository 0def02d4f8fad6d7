"""A workload is a seeded list of requests, which arrive at a mean rate of one a second until they are scaled."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from epd_connector.contracts.router_config import DEFAULT_TENANT
from epd_router.prediction.prompt import Prompt, PromptItem

SPREAD = 0.5
"""The standard deviation of a size's logarithm."""


class Request(Struct, frozen=True):
    """This is one request. Its prompt's hashes also name the runs of blocks in an engine's prefix cache."""

    prompt: Prompt
    output: int
    response_hash: int = 0
    """The hash that covers the prompt and the response, if a later prompt goes on from there."""
    tenant: str = DEFAULT_TENANT


class Session(Struct, frozen=True):
    """A session is a client's requests. It sends them an interval apart, but none before the last has ended."""

    start: float
    """In seconds."""
    requests: Sequence[Request]
    interval: float = 0.0


Draw = Callable[[random.Random], Sequence[Request]]
"""This makes one session's requests."""


def poisson(draw: Draw, requests: int, seed: int, interval: float = 0.0) -> list[Session]:
    """Return sessions with so many requests in all. More requests from the same seed begin with the same sessions."""
    generator, sessions, start = random.Random(seed), [], 0.0
    while requests > 0:
        drawn = draw(generator)
        start += generator.expovariate(1 / len(drawn))
        sessions.append(Session(start, drawn, interval))
        requests -= len(drawn)
    return sessions


@dataclass(frozen=True)
class Sizes:
    """These are the mean sizes, in tokens, of requests that share nothing."""

    text: int
    output: int
    images: tuple[int, int] = (0, 0)
    """The fewest and the most."""
    image_tokens: int = 0
    spread: float = SPREAD

    def __call__(self, generator: random.Random) -> list[Request]:
        images = [_size(generator, self.image_tokens, self.spread) for _ in range(generator.randint(*self.images))]
        text, output = _size(generator, self.text, self.spread), _size(generator, self.output, self.spread)
        return [unique_request(generator, text, images, output)]


def mixture(shares: dict[Draw, float]) -> Draw:
    draws, weights = list(shares), list(shares.values())
    return lambda generator: generator.choices(draws, weights)[0](generator)


@dataclass(frozen=True)
class Conversation:
    """Each turn of a conversation sends all earlier turns and responses again, and adds a text and an image."""

    turns: int
    text: int
    image_tokens: int
    output: int

    def __call__(self, generator: random.Random) -> list[Request]:
        requests, hashes, ends, items, tokens = [], list[int](), list[int](), list[PromptItem](), 0
        for _ in range(self.turns):
            image = _size(generator, self.image_tokens)
            items.append(PromptItem(f"{generator.getrandbits(64):016x}", "image", image, tokens + image))
            tokens += image + _size(generator, self.text)
            output, asked, responded = (
                _size(generator, self.output),
                generator.getrandbits(60),
                generator.getrandbits(60),
            )
            prompt = Prompt(tokens, (*hashes, asked), (*ends, tokens), tuple(items))
            requests.append(Request(prompt, output, responded))
            hashes += asked, responded
            ends += tokens, (tokens := tokens + output)
        return requests


def _size(generator: random.Random, mean: int, spread: float = SPREAD) -> int:
    return max(1, round(generator.lognormvariate(math.log(mean) - spread**2 / 2, spread)))


def unique_request(
    generator: random.Random, text: int, images: Sequence[int], output: int, shared: Sequence[int] = ()
) -> Request:
    """Return a request whose images and text no other has. Before them come runs that all have, with these ends."""
    start = max(shared, default=0)
    ends = [start + end for end in itertools.accumulate(images)]
    items = [PromptItem(f"{generator.getrandbits(64):016x}", "image", *each) for each in zip(images, ends, strict=True)]
    tokens = start + max(1, text) + sum(images)
    return Request(Prompt(tokens, (*shared, generator.getrandbits(60)), (*shared, tokens), items), max(1, output))
