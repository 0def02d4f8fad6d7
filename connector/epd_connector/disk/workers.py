"""This module runs one disk's I/O on threads. A call that hangs cannot be interrupted, so it is left behind."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from epd_connector.disk.faults import DiskError, Fault

THREADS = 8
MAX_WRITERS = 3
MAX_HUNG = 3
MAX_WAITING = 16384


class Task:
    """A task is one read or write with a deadline. `done` is called once, on any thread, with the error if any."""

    __slots__ = ("_done", "_lock", "deadline", "over", "work")

    def __init__(self, work: Callable[["Task"], None], done: Callable[[Exception | None], None], deadline: float):
        self.work, self._done, self.deadline = work, done, deadline
        self._lock = threading.Lock()
        self.over = False

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """After `done` the caller's memory belongs to someone else, however late the disk answers."""
        with self._lock:
            if self.over:
                raise DiskError(Fault.TIMEOUT, "nobody waits for this any more")
            yield

    def end(self, error: Exception | None) -> None:
        with self._lock:
            was_over, self.over = self.over, True
        if not was_over:
            self._done(error)


class _Queue:
    def __init__(self) -> None:
        self.waiting: deque[Task] = deque()
        self.running: set[Task] = set()
        self.hung = False


class Workers:
    """This thread pool runs reads first, never gives writes every thread, and fails tasks that are overdue."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._changed = threading.Condition()
        self._reads, self._writes = _Queue(), _Queue()
        self._closed = threading.Event()
        # Daemons, or one that hangs would keep the process from ending.
        for target in (self._watch, *[self._serve] * THREADS):
            threading.Thread(target=target, name="epd-disk", daemon=True).start()

    def submit(self, task: Task, *, write: bool) -> None:
        queue = self._writes if write else self._reads
        with self._changed:
            refused = queue.hung or self._closed.is_set()
            if not refused and len(queue.waiting) < MAX_WAITING:
                queue.waiting.append(task)
                self._changed.notify()
                return
        if refused:
            task.end(DiskError(Fault.TIMEOUT, "the disk has still not answered earlier calls"))
        else:
            task.end(DiskError(Fault.BACKLOG, f"{MAX_WAITING} calls already wait for the disk"))

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._expire(float("inf"))

    def _next(self) -> _Queue | None:
        if self._reads.waiting:
            return self._reads
        return self._writes if self._writes.waiting and len(self._writes.running) < MAX_WRITERS else None

    def _serve(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._changed:
            while not (queue := self._next()):
                if self._closed.is_set():
                    return False
                self._changed.wait()
            queue.running.add(task := queue.waiting.popleft())
        try:
            if not task.over:
                task.work(task)
        except Exception as error:  # noqa: BLE001 (whoever is told reports it)
            task.end(error)
        else:
            task.end(None)
        with self._changed:
            queue.running.remove(task)
            queue.hung = False
            if self._reads.waiting and self._writes.waiting:
                self._changed.notify()
        return True

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._timeout / 10)):
            self._expire(time.monotonic())

    def _expire(self, now: float) -> None:
        late: list[Task] = []
        with self._changed:
            for queue in self._reads, self._writes:
                overdue = [task for task in queue.running if task.deadline < now]
                queue.hung = len(overdue) >= MAX_HUNG
                late += overdue
                while queue.waiting and (queue.hung or queue.waiting[0].deadline < now):
                    late.append(queue.waiting.popleft())
        for task in late:
            task.end(DiskError(Fault.TIMEOUT, f"the disk did not answer within {self._timeout:g}s"))
