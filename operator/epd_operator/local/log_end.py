"""The end of a container's log, for saying why it failed."""

import re
from collections import deque

_LINES = 25
_FRAME = re.compile(r'  File ".*", line \d+')


class LogEnd:
    """Leaves out tracebacks' frames: an engine ends with pages of them, which push the real cause out of sight."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=_LINES)
        self._margin: int | None = None
        """Where the last frame began, after the logger's prefix. Its source lines are indented from there."""

    def add(self, line: str) -> None:
        if frame := _FRAME.search(line):
            self._margin = frame.start()
        elif self._margin is None or not line.startswith("    ", self._margin):
            self._margin = None
            self.lines.append(line)
