"""The requests. Each begins with words of its own, so that no engine finds it in its prefix cache."""

import base64
import io
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

from PIL import Image

Question = list[dict[str, object]]
"""The parts of one user message."""

IMAGE_SIZE = (512, 512)
USES_OF_A_REPEATED_IMAGE = 5
_WORDS = ("red", "green", "house", "tree", "river", "small", "large", "near", "under", "over", "light", "dark")


def _text(dice: random.Random, words: int) -> dict[str, object]:
    return {"type": "text", "text": " ".join([str(dice.randrange(10**5, 10**6)), *dice.choices(_WORDS, k=words)])}


def _image(dice: random.Random) -> dict[str, object]:
    """Noise, as `vllm bench serve` makes it."""
    file = io.BytesIO()
    Image.frombytes("RGB", IMAGE_SIZE, dice.randbytes(IMAGE_SIZE[0] * IMAGE_SIZE[1] * 3)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _only_text(dice: random.Random) -> Iterator[Question]:
    return ([_text(dice, 350)] for _ in count())


def _new_images(number: int) -> Callable[[random.Random], Iterator[Question]]:
    return lambda dice: ([_text(dice, 20), *(_image(dice) for _ in range(number))] for _ in count())


def _repeated_images(dice: random.Random) -> Iterator[Question]:
    while True:
        image = _image(dice)
        yield from ([_text(dice, 20), image] for _ in range(USES_OF_A_REPEATED_IMAGE))


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[random.Random], Iterator[Question]]
    period: int = 1
    """A sample is a multiple of this, or it would have another share of repeats."""

    def sample(self, at_least: int, seed: str) -> list[Question]:
        dice, size = random.Random(f"{self.name} {seed}"), -(-at_least // self.period) * self.period
        return dice.sample(list(islice(self.make(dice), size)), size)


TEXT = Workload("Text", _only_text)
ONE_NEW = Workload("One new image", _new_images(1))
FOUR_NEW = Workload("Four new images", _new_images(4))
REPEATED = Workload("80% repeated images", _repeated_images, USES_OF_A_REPEATED_IMAGE)
WORKLOADS = (TEXT, ONE_NEW, FOUR_NEW, REPEATED)
