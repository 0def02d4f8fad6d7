"""The prefix index remembers which engine was last sent each start of a prompt, and so probably has its KV cache.

The router has no tokens, so a start is known by its length and a checksum of its text.
"""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from epd_router.api.parts import Part
from epd_router.api.request import InferenceRequest
from epd_router.engine_client.engine import Engine
from epd_router.state.encodings import Media

SHORTEST = 256
"""Characters. A shorter start saves less than waiting behind another request costs."""
LONGEST = 1 << 17
MAX_HASHES = 1 << 16
_MOST_TEXTS = 256


def prefix_hashes(request: InferenceRequest, media: Media) -> list[int]:
    """Hash the prompt up to the end of each text, and up to each doubling of the length within one."""
    state = zlib.crc32(request.strings.start_of(repr(request.fields.get("cache_salt")), SHORTEST))
    hashes, length, step = [], 0, SHORTEST
    for _, text in zip(range(_MOST_TEXTS), _texts(request, media), strict=False):
        while length + len(text) >= step and step <= LONGEST:
            state, text = zlib.crc32(text[: step - length], state), text[step - length :]
            length, step = step, 2 * step
            hashes.append(length << 32 | state)
        if step > LONGEST:
            break
        state, length = zlib.crc32(text, state), length + len(text)
        if text and length > SHORTEST:
            hashes.append(length << 32 | state)
    return hashes


def _texts(request: InferenceRequest, media: Media) -> Iterable[bytes]:
    for content in request.contents():
        if isinstance(content, Part):
            yield media.id_of(content).encode().ljust(SHORTEST)  # an item is many tokens
        elif isinstance(content, str):
            yield request.strings.start_of(content, LONGEST)[:-1]


class PrefixIndex:
    """This maps the most recently used hashes to their engines."""

    def __init__(self) -> None:
        self._last: OrderedDict[int, Engine] = OrderedDict()

    def match(self, hashes: Sequence[int]) -> list[Engine]:
        """Return the engines that were sent a start of this prompt, the one with the longest first."""
        return list(filter(None, map(self._last.get, reversed(hashes))))

    def add(self, hashes: Sequence[int], engine: Engine) -> None:
        for each in hashes:
            self._last[each] = engine
            self._last.move_to_end(each)
        while len(self._last) > MAX_HASHES:
            self._last.popitem(last=False)
