"""The requests of a soak, each with a plain server's answer."""

import random
from concurrent.futures import ThreadPoolExecutor

from rig import images
from rig.asking import CHAT, question

NEAR_TIE = 1e-3
"""Between the two likeliest tokens. The shape of a batch moves the last digits, and could then change the text."""
WORDS = ["river", "stone", "cloud", "seven", "green", "under", "quickly", "window", "paper", "storm"]
SIZES = [(112, 112), (224, 224), (336, 112), (448, 448)]
FRAME_RATES = [1, 24, 25, 29.97, 30]


def with_responses(plain, count):
    asked = [_question(random.Random(number)) for number in range(count)]
    with ThreadPoolExecutor(4) as clients:
        return [pair for pair in clients.map(lambda one: _with_response(plain, one), asked) if pair]


def _question(chance):
    def image():
        seed = chance.randrange(150)  # so that some come again, in other prompts
        return images.noise(seed, SIZES[seed % len(SIZES)])

    def video():
        seed = chance.randrange(30)
        return images.video(seed, frames=5 + seed % 4, fps=FRAME_RATES[seed % len(FRAME_RATES)])

    media = chance.choice([[], [image], [image], [image, image], [video]])
    opening, ending = (" ".join(chance.choices(WORDS, k=chance.choice([1, 20, 200]))) for _ in range(2))
    return question(opening, *(make() for make in media), ending, max_tokens=chance.choice([1, 8, 24]))


def _with_response(plain, asked):
    [choice] = plain.request(CHAT, asked | {"top_logprobs": 2}).json()["choices"]
    gaps = [token["logprob"] - token["top_logprobs"][1]["logprob"] for token in choice["logprobs"]["content"]]
    return (asked, plain.ask(asked)) if min(gaps) > NEAR_TIE else None
