"""Runs a consuming rank's transfers in the background, and keeps their outcomes for the next engine step."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from epd_connector.failures import Reason, TransferError, logger
from epd_connector.handoff import Peer
from epd_connector.stats import Outcome, Stats

THREADS = 64
THREADS_A_PEER = 4
"""So that a producer that has frozen holds up only its own transfers."""


class _Job(NamedTuple):
    name: str
    transfer: Callable[[float], int]
    start: float


@dataclass
class _Line:
    running: int = 0
    waiting: deque[_Job] = field(default_factory=deque)


class Puller:
    """The queues need no bound of their own: the scheduler starts a transfer only once it has memory for it."""

    def __init__(self, timeout: float, stats: Stats) -> None:
        self._timeout, self._stats = timeout, stats
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="epd-pull")
        self._lock = threading.Lock()
        self._lines: dict[Peer, _Line] = {}
        self._outcomes: deque[Outcome] = deque()

    def start(self, name: str, source: Peer, transfer: Callable[[float], int]) -> None:
        """`transfer` takes a deadline and returns the bytes received. Whatever it does, it gets one outcome."""
        with self._lock:
            self._lines.setdefault(source, _Line()).waiting.append(_Job(name, transfer, time.monotonic()))
            self._advance(source)

    def take_outcomes(self) -> list[Outcome]:
        return [self._outcomes.popleft() for _ in range(len(self._outcomes))]

    def close(self) -> None:
        """Waits for the transfers that are running, so interrupt their links first."""
        with self._lock:
            for line in self._lines.values():
                line.waiting.clear()
        self._threads.shutdown(cancel_futures=True)

    def _advance(self, source: Peer) -> None:
        line = self._lines[source]
        if line.waiting and line.running < THREADS_A_PEER:
            line.running += 1
            with contextlib.suppress(RuntimeError):  # no thread could be started, so the job waits for a running one
                self._threads.submit(self._run, line.waiting.popleft(), source)
        elif not line.running:
            del self._lines[source]

    def _run(self, job: _Job, source: Peer) -> None:
        outcome = self._outcome(job, f"{source.host}, port {source.data}")
        if outcome.failure:
            self._stats.count("failures", outcome.failure)
        else:
            self._stats.transferred("received", outcome.bytes, outcome.seconds)
        self._outcomes.append(outcome)
        with self._lock:
            self._lines[source].running -= 1
            self._advance(source)

    def _outcome(self, job: _Job, source: str) -> Outcome:
        try:
            return Outcome(job.name, job.transfer(job.start + self._timeout), time.monotonic() - job.start)
        except TransferError as error:
            logger.warning("Could not receive %s from %s: %s", job.name, source, error)
            return Outcome(job.name, failure=error.reason)
        except Exception:
            logger.exception("Could not receive %s from %s", job.name, source)
            return Outcome(job.name, failure=Reason.INTERNAL)
