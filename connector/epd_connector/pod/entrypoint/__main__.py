"""`python3 -m epd_connector.pod.entrypoint [--wait=SECONDS] COMMAND...` runs a command and lets its clean-up finish.

A container ends with its first process. On SIGTERM, Ascend's worker leaves the unloading of its static kernels to a
detached process, which would die with vLLM if vLLM were the first. With `--leader`, the command is a follower: vLLM
would stop its ranks at once, under the requests that the leader is still draining.
"""

import argparse
import math
import os
import signal
import sys
import time

from epd_connector.pod.entrypoint import say
from epd_connector.pod.entrypoint.descendants import adopt_orphans, all_end_by, kill_all, stop_workers
from epd_connector.pod.entrypoint.leader import Leader

_FORWARDED = {signal.SIGTERM, signal.SIGINT}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_LOOK_UP_PERIOD = 2.0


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
