"""Keeps one decode engine, which may freeze at any moment, from holding all of a prefill rank's staging lanes."""

import contextlib
import threading
import time
from collections.abc import Iterator

from epd_connector.contracts.failures import Reason
from epd_connector.contracts.ranks import MAX_TRANSFERS_PER_ENGINE
from epd_connector.transport.server import RefusedError


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[str] = []

    @contextlib.contextmanager
    def taken(self, reader: str, deadline: float) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._readers.count(reader) < MAX_TRANSFERS_PER_ENGINE, deadline - time.monotonic()
            ):
                raise RefusedError(Reason.TIMEOUT, "the consumer's other transfers did not end in time")
            self._readers.append(reader)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(reader)
                self._changed.notify_all()
