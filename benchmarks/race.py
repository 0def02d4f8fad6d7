"""Lets several pairs take turns at one piece of work. A pair is stopped between its turns, as some spin when idle."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from benchmarks.pairs.work import Work
from rig.engine import CONNECTOR_VARIABLES
from rig.namespace import Namespace, private_network

TURNS = 7
PATIENCE = 300


@dataclass(frozen=True)
class Entrant:
    module: str
    """In `benchmarks.pairs`."""
    work: Work
    options: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    seconds: float
    """The median round."""
    growth: Sequence[int]
    """Of the producer's and the consumer's memory, in bytes."""


def race(entrants: Sequence[Entrant], rounds: int) -> list[tuple[Entrant, Result]]:
    """Each turn has this many rounds, and the first turn only warms up. Mooncake needs a network of its own."""
    with private_network() as network, contextlib.ExitStack() as running:
        pairs = [running.enter_context(_running(entrant, network)) for entrant in entrants]
        turns = [[pair.take_turn(rounds) for pair in pairs] for _ in range(1 + TURNS)][1:]
    return [
        (entrant, Result(statistics.median(each for seconds, _ in own for each in seconds), own[-1][1]))
        for entrant, *own in zip(entrants, *turns, strict=True)
    ]


@dataclass
class _Pair:
    process: subprocess.Popen[str]
    log: IO[str]

    def take_turn(self, rounds: int) -> tuple[list[float], list[int]]:
        assert self.process.stdin and self.process.stdout
        os.killpg(self.process.pid, signal.SIGCONT)
        print(rounds, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], PATIENCE)[0] or not (
            line := self.process.stdout.readline()
        ):
            self.log.seek(0)
            raise RuntimeError(f"{self.process.args} gave no result:\n{self.log.read()[-4000:]}")
        os.killpg(self.process.pid, signal.SIGSTOP)
        seconds, growth = json.loads(line)
        return seconds, growth


@contextlib.contextmanager
def _running(entrant: Entrant, network: Namespace) -> Iterator[_Pair]:
    arguments = entrant.module, json.dumps(dataclasses.astuple(entrant.work)), json.dumps(entrant.options)
    argv = network.inside([sys.executable, "-m", "benchmarks.pairs", *arguments])
    environment = {**os.environ, **CONNECTOR_VARIABLES, "OMP_NUM_THREADS": "1", **entrant.variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(argv, env=environment, stderr=log, start_new_session=True, **pipes) as process,
    ):
        try:
            yield _Pair(process, log)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
