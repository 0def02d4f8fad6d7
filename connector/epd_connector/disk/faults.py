"""This module names the reasons for which an entry was not read or written."""

import errno
from enum import StrEnum


class Fault(StrEnum):
    """A fault is the `reason` label of the disks' metrics."""

    MISSING = "missing"
    CORRUPT = "corrupt"
    DENIED = "denied"
    DISK_FULL = "disk_full"
    IO_ERROR = "io_error"
    TIMEOUT = "timeout"
    BACKLOG = "backlog"
    TOO_LARGE = "too_large"
    ALL_PINNED = "all_pinned"
    INTERNAL = "internal"


_BY_NUMBER = {
    **dict.fromkeys((errno.ENOENT, errno.ESTALE), Fault.MISSING),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Fault.DENIED),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), Fault.DISK_FULL),
}


class DiskError(Exception):
    """A read or a write has failed for a known reason."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


def fault_of(error: Exception) -> Fault:
    if isinstance(error, DiskError):
        return error.fault
    return _BY_NUMBER.get(error.errno or 0, Fault.IO_ERROR) if isinstance(error, OSError) else Fault.INTERNAL
