"""Runs a consuming rank's transfers in the background, and keeps their outcomes for the next engine step."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from epd_connector.failures import Reason, TransferError, logger
from epd_connector.stats import Outcome, Stats

THREADS = 16


class Puller:
    """The queue needs no bound of its own: the scheduler starts a transfer only once it has memory for it."""

    def __init__(self, timeout: float, stats: Stats) -> None:
        self._timeout, self._stats = timeout, stats
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="epd-pull")
        self._outcomes: deque[Outcome] = deque()

    def start(self, name: str, source: str, transfer: Callable[[float], int]) -> None:
        """`transfer` takes a deadline and returns the bytes received. Whatever it does, it gets one outcome."""
        self._threads.submit(self._run, name, source, transfer, time.monotonic())

    def take_outcomes(self) -> list[Outcome]:
        return [self._outcomes.popleft() for _ in range(len(self._outcomes))]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, name: str, source: str, transfer: Callable[[float], int], start: float) -> None:
        try:
            size = transfer(start + self._timeout)
        except TransferError as error:
            logger.warning("Could not receive %s from %s: %s", name, source, error)
            self._fail(name, error.reason)
        except Exception:
            logger.exception("Could not receive %s from %s", name, source)
            self._fail(name, Reason.INTERNAL)
        else:
            seconds = time.monotonic() - start
            self._stats.transferred("received", size, seconds)
            self._outcomes.append(Outcome(name, size, seconds))

    def _fail(self, name: str, reason: Reason) -> None:
        self._stats.count("failures", reason)
        self._outcomes.append(Outcome(name, failure=reason))
