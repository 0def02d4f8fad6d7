"""The first process of Ascend pods and of followers, with real processes."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rig import requirements
from rig.run import Logged
from rig.wait import until

FIRST = [sys.executable, "-m", "epd_connector.pod.entrypoint"]
NAMESPACE = requirements.unshare("--pid", "--fork", "--mount-proc", "--kill-child")

# Each process of these scripts blocks by reading the pipe `gate` or `never`, and so ends with the test.
CLEAN_UP = "sh -c 'echo $$ > cleaning; read _ < gate; touch cleaned'"
SERVE = "touch serving; read _ < never"


class Pod:
    def __init__(self, folder, prefix, script, wait):
        self.folder = folder
        self.pipes = {}
        for name in ("gate", "never"):
            os.mkfifo(folder / name)
            self.pipes[name] = os.open(folder / name, os.O_RDWR)
        (folder / "script").write_text(script)
        command = [*prefix, *FIRST, f"--wait={wait}", "sh", "script"]
        self.process = subprocess.Popen(command, cwd=folder, start_new_session=True)
        self.pid = until(lambda: children(self.process.pid), "PID 1")[0] if prefix else self.process.pid

    def has(self, name):
        return (self.folder / name).exists()

    def wait_for(self, name):
        until(lambda: self.has(name), name)

    def pid_in(self, name):
        return int(until(lambda: self.has(name) and (self.folder / name).read_text(), name))

    def idle_command(self):
        """A shell can miss a signal that comes while it starts a program, or just before it blocks."""

        def is_idle(pid):
            with contextlib.suppress(OSError):
                reading = Path(f"/proc/{pid}/fd/0").readlink().name == "never"
                return reading and ") S " in Path(f"/proc/{pid}/stat").read_text()

        return until(lambda: next(filter(is_idle, children(self.pid)), None), "the command to block")

    def open_gate(self):
        os.write(self.pipes["gate"], b"\n")

    def close(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait(10)
        for pipe in self.pipes.values():
            os.close(pipe)


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(stat.name))
    return found


def exists(pid):
    return Path(f"/proc/{pid}").exists()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as pods:
        yield lambda script, wait=60, prefix=(): pods.enter_context(
            contextlib.closing(Pod(tmp_path, prefix, script, wait))
        )


@pytest.fixture(params=["below another process", "as PID 1"])
def prefix(request):
    if request.param != "as PID 1":
        return ()
    if subprocess.run([*NAMESPACE, "true"], capture_output=True, timeout=10).returncode:
        (pytest.fail if requirements.in_ci() else pytest.skip)("needs permission to make a PID namespace")
    return NAMESPACE


@pytest.mark.parametrize("detached", [f"setsid {CLEAN_UP} &", f"({CLEAN_UP} &);"], ids=["setsid", "double fork"])
def test_a_child_that_outlives_its_parent_finishes_its_work(start, prefix, detached):
    pod = start(f"stop() {{ {detached} exit 7; }}; trap stop TERM; {SERVE}", prefix=prefix)
    command = pod.idle_command()
    os.kill(pod.pid, signal.SIGTERM)
    pod.wait_for("cleaning")
    until(lambda: not exists(command), "the command to end")
    os.kill(pod.pid, signal.SIGTERM)  # an impatient second one
    pod.open_gate()
    assert pod.process.wait(10) == 7
    assert pod.has("cleaned")


def test_a_child_that_never_ends_is_killed_at_the_bound(start, prefix, capfd):
    pod = start(f"setsid {CLEAN_UP} & {SERVE}", wait=0.3, prefix=prefix)
    pod.wait_for("cleaning")
    [child] = children(pod.idle_command())
    asked = time.monotonic()
    os.kill(pod.pid, signal.SIGTERM)
    assert pod.process.wait(10) == 143
    assert time.monotonic() - asked >= 0.3
    assert not exists(child)
    assert "left 0.3 s after sh ended" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command_alone(start, number):
    pod = start(f"{CLEAN_UP} & {SERVE}")
    worker = pod.pid_in("cleaning")
    pod.idle_command()
    pod.process.send_signal(number)
    until(lambda: children(pod.pid) == [worker], "the command to end")
    pod.open_gate()
    assert pod.process.wait(10) == 128 + number
    assert pod.has("cleaned")


def test_orphans_are_reaped_while_the_command_runs(start):
    pod = start(f"({CLEAN_UP} &); {SERVE}")
    orphan = pod.pid_in("cleaning")
    until(lambda: orphan in children(pod.pid), "the adoption")
    pod.open_gate()
    until(lambda: not exists(orphan), "the orphan to be reaped")
    assert pod.process.poll() is None


def test_after_a_crash_workers_are_told_to_stop_and_their_clean_up_finishes(start, prefix):
    worker = f"stop() {{ setsid {CLEAN_UP} & exit; }}; trap stop TERM; {SERVE}"
    pod = start(f"({worker}) & read _ < gate; exit 1", prefix=prefix)
    pod.wait_for("serving")
    pod.open_gate()
    pod.wait_for("cleaning")
    pod.open_gate()
    assert pod.process.wait(10) == 1
    assert pod.has("cleaned")


def test_after_a_crash_a_deaf_worker_is_killed_before_the_clean_up_ends(start):
    pod = start(f"trap '' TERM; sh -c 'echo $$ > worker; read _ < never' & setsid {CLEAN_UP} & {SERVE}", wait=2)
    worker = pod.pid_in("worker")
    pod.wait_for("cleaning")
    os.kill(pod.idle_command(), signal.SIGKILL)
    until(lambda: not exists(worker), "the worker to be killed")
    pod.open_gate()
    assert pod.process.wait(10) == 137
    assert pod.has("cleaned")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["true"], 0),
        (["--", "sh", "-c", 'test "$0" = --wait=x && exit 42', "--wait=x"], 42),
        (["sh", "-c", "kill -PIPE $$"], 141),
        (["no-such-command"], 127),
        (["/"], 126),
        (["--wait=nan", "true"], 2),
        ([], 2),
    ],
)
def test_the_status_is_what_a_shell_would_give(arguments, status):
    assert subprocess.run([*FIRST, *arguments], capture_output=True, timeout=10).returncode == status


@pytest.mark.parametrize(("most", "leader_stops"), [(600, True), (0.5, False)], ids=["leader-stops", "time-is-up"])
def test_a_follower_is_stopped_only_after_its_leader(most, leader_stops):
    host = "127.77.0.2"  # nothing else on the machine is connected to it
    with socket.create_server((host, 0)) as leader:
        leader.settimeout(30)
        code = f"import signal, socket; link = socket.create_connection({leader.getsockname()}); signal.pause()"
        command = [*FIRST, f"--leader={host}", f"--leader-wait={most}", sys.executable, "-c", code]
        with Logged(command) as follower, leader.accept()[0] as link:
            follower.process.terminate()
            until(lambda: "for the leader to stop" in follower.errors, "the follower to wait")
            if leader_stops:
                assert not select.select([link], [], [], 0)[0], "the command has hung up"
                link.close()
            assert follower.wait(30) == 128 + signal.SIGTERM
