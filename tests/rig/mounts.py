"""Folders that really are full, read-only or hung."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from rig import requirements
from rig.disks import MIB


class Mounted:
    """A file system in a mount namespace of its own, which this process reaches through /proc."""

    def __init__(self, holder, point):
        self._holder, self._point = holder, point
        self.path = Path(f"/proc/{holder.pid}/root{point}")

    def run(self, command):
        self._holder.stdin.write(f"{command}; echo $?\n")
        self._holder.stdin.flush()
        assert self._holder.stdout.readline() == "0\n", command

    def remount(self, options):
        self.run(f"mount -o remount,{options} {self._point}")

    @contextlib.contextmanager
    def hung(self):
        """A FUSE mount that nobody serves covers the folder, so every call on it blocks, as with a lost NFS server."""
        if not os.access("/dev/fuse", os.R_OK | os.W_OK) or os.geteuid():
            pytest.skip("a hung folder needs root and /dev/fuse")
        self.run(f"exec 7<>/dev/fuse; mount -ic -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 hung {self._point}")
        try:
            yield
        finally:
            self.run(f"exec 7>&-; umount -icl {self._point}")


@contextlib.contextmanager
def small_disk(point, size=64 * MIB):
    unshare = requirements.unshare("--mount")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        (pytest.fail if requirements.in_ci() else pytest.skip)("a small disk needs root or user namespaces")
    point.mkdir()
    with subprocess.Popen([*unshare, "sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        disk = Mounted(holder, point)
        disk.run(f"mount -t tmpfs -o size={size} small {point}")
        try:
            yield disk
        finally:
            holder.kill()
