"""`python3 -m epd_connector.pod.entrypoint [--wait=SECONDS] COMMAND...` runs a command and lets its clean-up finish.

A container ends with its first process. On SIGTERM, Ascend's worker leaves the unloading of its static kernels to a
detached process, which would die with vLLM if vLLM were the first. With `--leader`, the command is a follower: vLLM
would stop its ranks at once, under the requests that the leader is still draining.
"""

import argparse
import contextlib
import ctypes
import ipaddress
import math
import os
import signal
import socket
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_LEADER_POLL_PERIOD = 0.25
_ESTABLISHED = "01"

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_FORWARDED = {signal.SIGTERM, signal.SIGINT}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_LOOK_UP_PERIOD = 2.0
_PR_SET_CHILD_SUBREAPER = 36

# Seconds after a crash. Workers may notice it themselves, and SIGTERM is what makes the others start their clean-up.
_TERMINATE_WORKERS_AFTER = 1.0
_KILL_WORKERS_AFTER = 5.0
# A process that is stuck in a driver outlasts even SIGKILL.
_KILLING_TIMEOUT = 1.0


class Leader:
    """A leader counts as alive while this pod has a connection to it. Its name leaves DNS when it is told to stop."""

    def __init__(self, host: str, wait: float) -> None:
        self._host, self._wait = host, wait
        self._addresses: set[_Address] = set()
        self.is_found = False

    def look_up(self) -> None:
        """DNS may at first have no answer, or that for the pod that this leader replaces."""
        with contextlib.suppress(OSError):
            self._addresses |= {ipaddress.ip_address(each[4][0]) for each in socket.getaddrinfo(self._host, None)}
        self.is_found = self._is_connected()

    def outlast(self) -> None:
        deadline = time.monotonic() + self._wait
        if self._is_connected():
            say(f"waiting up to {self._wait:g} s for the leader to stop")
        while self._is_connected() and time.monotonic() < deadline:
            time.sleep(_LEADER_POLL_PERIOD)

    def _is_connected(self) -> bool:
        return not self._addresses.isdisjoint(_connected_addresses())


def _connected_addresses() -> Iterator[_Address]:
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, _, remote, state, *_ = line.split()
            if state == _ESTABLISHED:
                # The kernel prints an address as 32-bit numbers in the machine's byte order.
                words = struct.iter_unpack(">I", bytes.fromhex(remote.partition(":")[0]))
                address = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
                yield getattr(address, "ipv4_mapped", None) or address


def run(command: list[str], wait: float, leader: Leader | None = None) -> int:
    """Return the command's status, as a shell gives it, once nothing that it started is left."""
    # Blocked signals are kept for us, even as PID 1, so none is lost before the command exists.
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our parent ignored it, the kernel would discard statuses
    adopt_orphans()
    try:
        defaults = {*_FORWARDED, signal.SIGPIPE, signal.SIGXFSZ}  # Python ignores the last two
        pid = os.posix_spawnp(command[0], command, os.environ, setsigmask=(), setsigdef=defaults)
    except OSError as error:
        say(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126

    status, asked_to_stop = _supervise(pid, leader)
    ended = time.monotonic()
    if not asked_to_stop:
        stop_workers(ended, wait)
    if not all_end_by(ended + wait):
        say(f"killing the processes that are left {wait:g} s after {command[0]} ended")
        kill_all()
    return status


def _supervise(command: int, leader: Leader | None) -> tuple[int, bool]:
    """Forward signals until the command ends. Return its status, and whether it was asked to stop."""
    asked_to_stop = False
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == command:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code, asked_to_stop or bool(_FORWARDED & signal.sigpending())
        if not pid and (number := _next_signal(leader)) in _FORWARDED:
            if leader and not asked_to_stop:
                leader.outlast()
            asked_to_stop = True
            os.kill(command, number)


def _next_signal(leader: Leader | None) -> int:
    while leader and not leader.is_found:
        leader.look_up()
        if received := signal.sigtimedwait(_AWAITED, _LOOK_UP_PERIOD):
            return received.si_signo
    return signal.sigwait(_AWAITED)


def adopt_orphans() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        say(f"cannot adopt orphans, except as PID 1: {os.strerror(ctypes.get_errno())}")


def stop_workers(crashed: float, wait: float) -> None:
    """Free the devices for the restart. Any end that nobody asked for is a crash: vLLM may exit with 0 after one."""
    for number, delay in (
        (signal.SIGTERM, min(_TERMINATE_WORKERS_AFTER, wait / 4)),
        (signal.SIGKILL, min(_KILL_WORKERS_AFTER, wait / 2)),
    ):
        if all_end_by(crashed + delay):
            return
        # The clean-up has a session of its own.
        _send(number, [pid for pid, session in _descendants().items() if session == os.getsid(0)])


def kill_all() -> None:
    deadline = time.monotonic() + _KILLING_TIMEOUT
    while time.monotonic() < deadline:  # again and again, because one may fork between the listing and the signal
        _send(signal.SIGKILL, list(_descendants()))
        if all_end_by(time.monotonic() + _KILLING_TIMEOUT / 10):
            return


def all_end_by(deadline: float) -> bool:
    """Say whether every descendant ends in time. Each has an ancestor among our children. SIGCHLD must be blocked."""
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        if (left := deadline - time.monotonic()) <= 0:
            return False
        signal.sigtimedwait({signal.SIGCHLD}, left)


def _descendants() -> dict[int, int]:
    """Return each descendant's session, by its pid."""
    if Path("/proc/self").resolve().name != str(os.getpid()):
        return {}  # this /proc is another namespace's, and so are its numbers
    children: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for process in Path("/proc").iterdir():
        if process.name.isdigit():
            with contextlib.suppress(OSError, ValueError):  # it has ended
                _, parent, _, session, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
                children[int(parent)][int(process.name)] = int(session)
    found: dict[int, int] = {}
    parents = [os.getpid()]
    while parents:
        own = children.pop(parents.pop(), {})
        found |= own
        parents += own
    return found


def _send(number: signal.Signals, pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def say(message: str) -> None:
    print(f"epd: {message}", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m epd_connector.pod.entrypoint", allow_abbrev=False)
    parser.add_argument(
        "--wait", type=float, default=30, metavar="SECONDS", help="for the processes that outlive the command"
    )
    parser.add_argument("--leader", metavar="HOST", help="pass a signal on only once no connection to it is left")
    parser.add_argument("--leader-wait", type=float, default=120, metavar="SECONDS", help="the most to wait for that")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("name a command")
    for flag, seconds in ("--wait", arguments.wait), ("--leader-wait", arguments.leader_wait):
        if not 0 <= seconds < math.inf:
            parser.error(f"{flag} must be a number of seconds, 0 or more")
    return run(command, arguments.wait, Leader(arguments.leader, arguments.leader_wait) if arguments.leader else None)


if __name__ == "__main__":
    sys.exit(main())
