"""This module runs one disk of a store, and demotes entries from a full disk to the slower one."""

import contextlib
import errno
import functools
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import BinaryIO

from epd_connector.contracts.failures import logger
from epd_connector.contracts.metrics import Stats
from epd_connector.disk.faults import DiskError, Fault, fault_of
from epd_connector.disk.folder import CappedFolder, Folder, TempFile
from epd_connector.disk.index import Index, on_disk
from epd_connector.disk.workers import Task, Workers

MAINTENANCE_PERIOD = 1.0
_LOG_EVERY = 60.0
_ABOUT_THE_PROCESS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MAX_FAILED_ONCE = 4096
_TRIES_AT_MOVING_DOWN = 3
_COPY_PIECE = 1 << 20


class Tier:
    """A tier is one folder with its I/O threads, its periodic maintenance, its log lines and its metrics."""

    def __init__(
        self,
        label: str,
        path: Path,
        size: int | None,
        prefix: str,
        pinned: Collection[str],
        timeout: float,
        stats: Stats,
    ) -> None:
        """Without a size it is only read."""
        self.label, self._stats = label, stats
        self.index = Index(prefix, pinned)
        evicted = functools.partial(self.count, "evictions")
        self.folder = Folder(path, self.index) if size is None else CappedFolder(path, self.index, size, evicted)
        self.workers = Workers(timeout)
        self.opened, self._closed = threading.Event(), threading.Event()
        self._timeout, self._maintained, self._writable = timeout, time.monotonic(), False
        self.failed_once: set[str] = set()
        self._logged: dict[Fault, float] = {}
        for name in "hits", "misses", "writes", "evictions":
            self.count(name, 0)
        for fault in Fault:
            stats.count("disk_failures", f"{label}:{fault}", 0)
        self._keeper = threading.Thread(target=self._keep, name="epd-disk-maintenance", daemon=True)
        self._keeper.start()

    def takes(self, size: int) -> bool:
        return self._writable and isinstance(self.folder, CappedFolder) and on_disk(size) <= self.folder.room

    def count(self, name: str, amount: int = 1) -> None:
        self._stats.count(f"disk_{name}", self.label, amount)

    def report(self, error: Exception) -> None:
        fault = fault_of(error)
        self._stats.count("disk_failures", f"{self.label}:{fault}")
        if time.monotonic() > self._maintained + MAINTENANCE_PERIOD + self._timeout:  # the folder, or its lock, hangs
            self._note_writable(False)
        if self._should_log(fault):
            trace = error if fault is Fault.INTERNAL else None
            logger.warning("The %s tier in %s: %s: %s", self.label, self.folder.path, fault, error, exc_info=trace)

    def record_read_error(self, name: str, error: Exception) -> None:
        """Delete an entry that could not be read, unless the error may pass or says nothing about the file."""
        fault = fault_of(error)
        if fault in (Fault.DENIED, Fault.IO_ERROR) and getattr(error, "errno", None) not in _ABOUT_THE_PROCESS:
            if name in self.failed_once:
                self.index.invalidate(name)
            elif len(self.failed_once) >= _MAX_FAILED_ONCE:
                self.failed_once.clear()
            self.failed_once ^= {name}
        elif fault in (Fault.MISSING, Fault.CORRUPT):
            self.index.invalidate(name)

    def measure(self) -> None:
        if isinstance(self.folder, CappedFolder):
            self._stats.gauge(f"disk_bytes:{self.label}", self.index.size)
            self._stats.gauge(f"disk_stale_bytes:{self.label}", self.index.stale_size)

    def close(self, deadline: float) -> None:
        self._closed.set()
        self.workers.close()
        self._keeper.join(max(0, deadline - time.monotonic()))

    def _should_log(self, fault: Fault) -> bool:
        now = time.monotonic()
        if is_due := self._logged.get(fault, -_LOG_EVERY) + _LOG_EVERY <= now:
            self._logged[fault] = now
        return is_due

    def _keep(self) -> None:
        self._note_writable(False)
        self._maintain()
        if isinstance(self.folder, CappedFolder):
            logger.info(
                "The %s tier in %s has %d entries. It holds %d of %d bytes, and %d are of another key or identity",
                *(self.label, self.folder.path, self.index.entries),
                *(self.index.size, self.folder.room, self.index.stale_size),
            )
        self.opened.set()
        while not self._closed.is_set():
            self._closed.wait(MAINTENANCE_PERIOD)
            self._maintain()

    def _maintain(self) -> None:
        try:
            self.folder.maintain()
        except Exception as error:  # noqa: BLE001 (the engine can do without its disks)
            self._note_writable(False)
            if self._should_log(fault := fault_of(error)):
                self._stats.count("disk_failures", f"{self.label}:{fault}")
                logger.error(
                    "The %s tier cannot write to %s, and stores nothing until it can. "
                    "This engine runs as user %d, group %d. %s",
                    *(self.label, self.folder.path, os.geteuid(), os.getegid(), error),
                )
        else:
            self._note_writable(True)
        self._maintained = time.monotonic()
        self.measure()

    def _note_writable(self, writable: bool) -> None:
        self._writable = writable
        if isinstance(self.folder, CappedFolder):
            self._stats.gauge(f"disk_writable:{self.label}", int(writable))


class Tiering:
    """This moves entries between a store's tiers, which it is given fastest first."""

    def __init__(self, tiers: Sequence[Tier], timeout: float) -> None:
        self._tiers, self._timeout = tiers, timeout
        self._moving_down = threading.Lock()

    def place(self, tier: Tier, name: str, size: int, fill: Callable[[BinaryIO], object]) -> None:
        folder = tier.folder
        assert isinstance(folder, CappedFolder)
        try:
            temp = folder.reserve(size) if tier is self._tiers[-1] else self._reserve_above(folder, size)
            assert isinstance(temp, TempFile)
            folder.publish(temp, name, fill)
            tier.count("writes")
        except OSError as error:
            if fault_of(error) is Fault.DISK_FULL:
                with contextlib.suppress(OSError):
                    folder.free_space(size)
            raise
        finally:
            tier.measure()

    def _reserve_above(self, folder: CappedFolder, size: int) -> TempFile | list[str]:
        """What must leave is copied down first. A slow disk that fails or hangs loses those entries, and no others."""
        top, bottom = self._tiers
        tried: set[str] = set()
        deadline = time.monotonic() + self._timeout / 2

        def may_leave(name: str) -> bool:
            return name in tried or not top.index.has(name) or bottom.index.has(name)

        with self._moving_down:
            for _ in range(_TRIES_AT_MOVING_DOWN):  # more than one, because other processes change what is oldest
                if isinstance(found := folder.reserve(size, may_leave), TempFile):
                    return found
                self._move_down(found, deadline)
                tried.update(found)
            return folder.reserve(size)

    def _move_down(self, names: Sequence[str], deadline: float) -> None:
        top, bottom = self._tiers
        over = threading.Event()

        def work(task: Task) -> None:
            for name in names:
                if not task.over:
                    self.copy(name, top, bottom)

        def ended(error: Exception | None) -> None:
            if error:
                bottom.report(error)
            over.set()

        bottom.workers.submit(task := Task(work, ended, deadline), write=True)
        if not over.wait(max(0, deadline - time.monotonic())):
            task.end(DiskError(Fault.TIMEOUT, "entries could not move down in time, and were dropped"))

    def copy(self, name: str, source: Tier, target: Tier) -> bool:
        """Copy an entry's file as it is, without decrypting it. Return False if it has gone."""
        try:
            file = source.folder.open(name)
        except OSError:  # another process was faster, or the next read will report it
            return False
        with file:
            size = file.seek(0, 2)
            file.seek(0)
            self.place(target, name, size, functools.partial(shutil.copyfileobj, file, length=_COPY_PIECE))
        return True
