"""This module writes files into a tier, and demotes what is in their way to the slower one. It blocks on the disks."""

import contextlib
import functools
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from epd_connector.disk.faults import DiskError, Fault, fault_of
from epd_connector.disk.folder import CappedFolder, TempFile
from epd_connector.disk.tier import Tier
from epd_connector.disk.workers import Task

_TRIES_AT_MOVING_DOWN = 3
_COPY_PIECE = 1 << 20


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
