"""Runs installation steps side by side, shows their progress, and skips those that are already done."""

import fcntl
import hashlib
import inspect
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from rig.paths import CHECKOUT, RIG_HOME

HEARTBEAT = 20
_START = time.monotonic()


class InstallError(Exception):
    """Its text is all that the user sees."""


@dataclass(frozen=True, eq=False)
class Step:
    title: str
    action: Callable[["Shell"], None]
    makes: Path
    """Deleting this makes the step run again."""
    inputs: Sequence[Path | str] = ()
    """So does a change to these files, folders and values, or to the action's own source."""
    after: Sequence["Step"] = ()
    needs: Sequence[Callable[[], str | None]] = ()
    """Checks of the machine, each of which returns what is missing."""

    @property
    def _stamp(self):
        place = hashlib.sha256(bytes(self.makes)).hexdigest()[:8]
        return RIG_HOME / "steps" / f"{self.action.__name__}-{place}"

    def _digest(self):
        digest = hashlib.sha256(inspect.getsource(self.action).encode())
        for item in self.inputs:
            for content in [item.encode()] if isinstance(item, str) else _contents(item):
                digest.update(content)
        return digest.hexdigest()

    def is_done(self):
        return self.makes.exists() and self._stamp.exists() and self._stamp.read_text() == self._digest()

    def run(self):
        self._stamp.parent.mkdir(parents=True, exist_ok=True)
        with self._stamp.with_suffix(".log").open("a") as log:
            fcntl.flock(log, fcntl.LOCK_EX)  # another checkout may share the cache folder
            if self.is_done():
                return
            digest = self._digest()
            self._stamp.unlink(missing_ok=True)
            log.truncate(0)
            self.action(Shell(log))
            self._stamp.write_text(digest)


def _contents(path):
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and "__pycache__" not in file.parts:
            yield file.name.encode() + file.read_bytes()


class Shell:
    """Runs a step's commands, with their output in its log."""

    def __init__(self, log):
        self._log = log

    def __call__(self, *argv, cwd=CHECKOUT, env=None):
        argv = [str(word) for word in argv]
        print("$", shlex.join(argv), file=self._log, flush=True)
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        if status := subprocess.run(argv, cwd=cwd, env=env, **streams).returncode:
            tail = "\n".join(Path(self._log.name).read_text(errors="replace").splitlines()[-25:])
            raise InstallError(f"{tail}\n{Path(argv[0]).name} exited with {status}. The full log is {self._log.name}")


def _say(text):
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def _with_earlier(steps):
    return list(dict.fromkeys(each for step in steps for each in [*_with_earlier(step.after), step]))


def _check_machine(steps):
    checks = dict.fromkeys(check for step in steps for check in step.needs)
    if missing := [problem for check in checks if (problem := check())]:
        raise InstallError("This machine lacks:\n" + "\n".join(f"  - {problem}" for problem in missing))


def install(goals):
    """Run the goals and what they come after, each as soon as it can start."""
    waiting = [step for step in _with_earlier(goals) if not step.is_done()]
    _check_machine(waiting)
    running = {}
    with ThreadPoolExecutor(max(1, len(waiting))) as threads:
        while waiting or running:
            unfinished = {*waiting, *running.values()}
            for step in [step for step in waiting if unfinished.isdisjoint(step.after)]:
                _say(f"{step.title} ...")
                waiting.remove(step)
                running[threads.submit(step.run)] = step
            _await_one(running)


def _await_one(running):
    while not (finished := wait(running, HEARTBEAT, FIRST_COMPLETED).done):
        _say("still busy: " + "; ".join(step.title for step in running.values()))
    for future in finished:
        step = running.pop(future)
        _say(f"{step.title}: {'FAILED' if future.exception() else 'done'}")
        if future.exception() and running:
            _say(
                f"{future.exception()}\nLetting the other steps finish, so that the next run keeps them; Ctrl-C stops."
            )
        future.result()
