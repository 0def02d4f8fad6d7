"""Workers run a problem's trials side by side, in processes that each hold the problem."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from epd_simulator.planning.problem import Problem

_MOST_PROCESSES = 8
_Result = TypeVar("_Result")
_problem: Problem | None = None
"""In a worker."""


class Workers:
    """The processes end with the `with` block, or with their parent."""

    def __init__(self, problem: Problem) -> None:
        count = min(_MOST_PROCESSES, os.cpu_count() or 1)
        self._pool = ProcessPoolExecutor(count, initializer=_start, initargs=(problem,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(self, method: Callable[..., _Result], calls: Sequence[tuple[Any, ...]]) -> list[_Result]:
        """Call a method of the problem with each of these arguments, or raise BrokenExecutor if a process dies."""
        return list(self._pool.map(partial(_call, method), calls))


def _start(problem: Problem) -> None:
    global _problem
    _problem = problem
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C prints no traceback
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(method: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
    return method(_problem, *arguments)
