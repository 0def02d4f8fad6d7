"""Sends a prompt where its start has been computed before, unless that engine is much busier than another."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from epd_router.engine_client.engine import Engine
from epd_router.scheduling.load import Load
from epd_router.scheduling.owners import by_affinity

SHORTEST = 256
"""Characters. A shorter start saves less than waiting behind another request costs."""
LONGEST = 1 << 17
LOAD_MARGIN = 2
MAX_MARKS = 1 << 16
_MOST_TEXTS = 256


def marks_of(texts: Iterable[bytes], seed: bytes) -> list[int]:
    """A checksum of the prompt up to the end of each text, and up to each doubling of the length within one."""
    marks, state, length, step = [], zlib.crc32(seed), 0, SHORTEST
    for _, text in zip(range(_MOST_TEXTS), texts, strict=False):
        while length + len(text) >= step and step <= LONGEST:
            state, text = zlib.crc32(text[: step - length], state), text[step - length :]
            length, step = step, 2 * step
            marks.append(length << 32 | state)
        if step > LONGEST:
            break
        state, length = zlib.crc32(text, state), length + len(text)
        if text and length > SHORTEST:
            marks.append(length << 32 | state)
    return marks


class Prefixes:
    """A start that is new to this router goes to a lightest engine, by a rule on which all routers agree."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._last: OrderedDict[int, Engine] = OrderedDict()

    def choose(self, engines: Sequence[Engine], marks: Sequence[int]) -> Engine | None:
        if len(engines) < 2 or not marks:
            return self._load.lightest(engines)
        free = self._load.within(LOAD_MARGIN, engines)
        for mark in reversed(marks):
            if (engine := self._last.get(mark)) and engine in free:
                return engine
        return by_affinity(str(marks[0]), self._load.within(0, free))[0]

    def note(self, marks: Sequence[int], engine: Engine) -> bool:
        """Whether the engine has been sent a start of this prompt before."""
        known = False
        for mark in marks:
            known |= self._last.pop(mark, None) == engine
            self._last[mark] = engine
        while len(self._last) > MAX_MARKS:
            self._last.popitem(last=False)
        return known
