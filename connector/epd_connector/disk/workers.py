"""The threads that do one disk's I/O. A call that hangs cannot be interrupted, so it is left behind."""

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
    """`done` is called once, on any thread, with the error if there was one."""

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


class _Line:
    def __init__(self) -> None:
        self.waiting: deque[Task] = deque()
        self.running: set[Task] = set()
        self.hung = False


class Workers:
    """Reads go first, and writes never take every thread."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._changed = threading.Condition()
        self._reads, self._writes = _Line(), _Line()
        self._closed = threading.Event()
        # Daemons, or one that hangs would keep the process from ending.
        for target in (self._watch, *[self._serve] * THREADS):
            threading.Thread(target=target, name="epd-disk", daemon=True).start()

    def submit(self, task: Task, *, write: bool) -> None:
        line = self._writes if write else self._reads
        with self._changed:
            refused = line.hung or self._closed.is_set()
            if not refused and len(line.waiting) < MAX_WAITING:
                line.waiting.append(task)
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

    def _next(self) -> _Line | None:
        if self._reads.waiting:
            return self._reads
        return self._writes if self._writes.waiting and len(self._writes.running) < MAX_WRITERS else None

    def _serve(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._changed:
            while not (line := self._next()):
                if self._closed.is_set():
                    return False
                self._changed.wait()
            line.running.add(task := line.waiting.popleft())
        try:
            if not task.over:
                task.work(task)
        except Exception as error:  # noqa: BLE001 (whoever is told reports it)
            task.end(error)
        else:
            task.end(None)
        with self._changed:
            line.running.remove(task)
            line.hung = False
            if self._reads.waiting and self._writes.waiting:
                self._changed.notify()
        return True

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._timeout / 10)):
            self._expire(time.monotonic())

    def _expire(self, now: float) -> None:
        late: list[Task] = []
        with self._changed:
            for line in self._reads, self._writes:
                overdue = [task for task in line.running if task.deadline < now]
                line.hung = len(overdue) >= MAX_HUNG
                late += overdue
                while line.waiting and (line.hung or line.waiting[0].deadline < now):
                    late.append(line.waiting.popleft())
        for task in late:
            task.end(DiskError(Fault.TIMEOUT, f"the disk did not answer within {self._timeout:g}s"))
