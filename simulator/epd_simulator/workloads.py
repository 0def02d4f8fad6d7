"""A workload is a seeded list of requests, which arrive at a mean rate of one a second until they are scaled."""

import csv
import itertools
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from epd_connector.contracts.router_config import DEFAULT_TENANT
from epd_router.prediction.prompt import Prompt, PromptItem

SPREAD = 0.5
"""The standard deviation of a size's logarithm."""
MOONCAKE_BLOCK = 512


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

    def __call__(self, generator: random.Random) -> list[Request]:
        images = [_size(generator, self.image_tokens) for _ in range(generator.randint(*self.images))]
        return [_unique(generator, _size(generator, self.text), images, _size(generator, self.output))]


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


def read_servegen(file: Path) -> list[Session]:
    """Read a CSV with the columns seconds, text_tokens, image_tokens and output_tokens. Its requests share nothing."""
    generator = random.Random(0)

    def read(row: dict[str, str]) -> tuple[float, Request]:
        images = [int(size) for size in row["image_tokens"].split()]
        return float(row["seconds"]), _unique(generator, int(row["text_tokens"]), images, int(row["output_tokens"]))

    with file.open(encoding="utf-8-sig", newline="") as lines:
        return _at_one_a_second(map(read, csv.DictReader(lines)))


def read_mooncake(file: Path) -> list[Session]:
    """Read a Mooncake trace, whose `hash_ids` name the blocks of each prompt."""

    def read(line: str) -> tuple[float, Request]:
        row = json.loads(line)
        tokens, hashes = row["input_length"], [each + 1 for each in row["hash_ids"]]
        ends = [min(tokens, MOONCAKE_BLOCK * (index + 1)) for index in range(len(hashes))]
        return row["timestamp"], Request(Prompt(tokens, hashes, ends), max(1, row["output_length"]))

    with file.open(encoding="utf-8-sig") as lines:
        return _at_one_a_second(map(read, filter(str.strip, lines)))


def _at_one_a_second(rows: Iterator[tuple[float, Request]]) -> list[Session]:
    timed = sorted(rows, key=lambda row: row[0])
    first, scale = timed[0][0], len(timed) / (timed[-1][0] - timed[0][0])
    return [Session((time - first) * scale, [request]) for time, request in timed]


def _size(generator: random.Random, mean: int) -> int:
    return max(1, round(generator.lognormvariate(math.log(mean) - SPREAD**2 / 2, SPREAD)))


def _unique(generator: random.Random, text: int, images: list[int], output: int) -> Request:
    ends = itertools.accumulate(images)
    items = [PromptItem(f"{generator.getrandbits(64):016x}", "image", *each) for each in zip(images, ends, strict=True)]
    tokens = max(1, text) + sum(images)
    return Request(Prompt(tokens, (generator.getrandbits(60),), (tokens,), items), max(1, output))
