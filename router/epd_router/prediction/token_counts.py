"""The token counter estimates a prompt's tokens from its bytes and pixels, and learns from the `usage` of responses.

How many tokens an item has depends on the model: it can follow the pixels, stop at a limit, or be fixed. So each
modality has a rate for each class of sizes, and a class that is new takes the rate of the nearest one,
as far as that is plausible.
"""

import math
from collections.abc import Sequence

TEMPLATE = 16
"""The tokens that a chat template adds to a prompt."""
_FIRST_RATES = {"text": 1 / 4, "image": 1 / 1024, "video": 1 / 1024, "audio": 1 / 1600}
"""For each pixel of an image, and for each byte of the others."""
_CLASSES_PER_DOUBLING = 2
_WEIGHT = 0.2
_SHORTEST_TEXT = 256


class TokenCounter:
    """This has the rates of one cluster's model."""

    def __init__(self) -> None:
        self.per_byte = _FIRST_RATES["text"]
        self._rates: dict[str, dict[int, float]] = {}

    def of_item(self, modality: str, size: int) -> int:
        return max(1, round(size * self._rate(modality, _class_of(size))))

    def learn(self, text_bytes: int, items: Sequence[tuple[str, int]], tokens: int) -> None:
        """Take note of a prompt's true length. Its items are given by modality and size."""
        text, media = TEMPLATE + text_bytes * self.per_byte, sum(self.of_item(*item) for item in items)
        if not items and text_bytes >= _SHORTEST_TEXT:
            # A chat template can add any amount of text, so one prompt moves the rate only so far.
            rate = min(1, 2 * self.per_byte, max(1, tokens - TEMPLATE) / text_bytes)
            self.per_byte += _WEIGHT * (rate - self.per_byte)
        elif items and tokens > 2 * text:  # or else the error in the text would hide the items
            classes = {(modality, _class_of(size)) for modality, size in items}
            for (modality, size_class), rate in [(each, self._rate(*each)) for each in classes]:
                rates = self._rates.setdefault(modality, {})
                weight = _WEIGHT if size_class in rates else 1
                rates[size_class] = rate * ((tokens - text) / media) ** weight

    def _rate(self, modality: str, size_class: int) -> float:
        if not (rates := self._rates.get(modality)):
            return _FIRST_RATES[modality]
        nearest = min(rates, key=lambda known: abs(known - size_class))
        same_tokens = rates[nearest] * 2 ** ((nearest - size_class) / _CLASSES_PER_DOUBLING)
        return min(rates[nearest], max(same_tokens, _FIRST_RATES[modality]))


def _class_of(size: int) -> int:
    return round(_CLASSES_PER_DOUBLING * math.log2(max(1, size)))
