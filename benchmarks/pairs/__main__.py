"""Runs one pair. Each line of input asks for a number of rounds, and each line of output has their figures."""

import gc
import importlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TextIO

from benchmarks.pairs.work import Work


class _Growth:
    """Of the process's resident memory, at its peak."""

    def __init__(self) -> None:
        gc.freeze()  # as vLLM's processes do once they have started
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._start = self._peak()

    def bytes(self) -> int:
        return self._peak() - self._start

    def _peak(self) -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _produce(module: str, work: Work, options: dict[str, Any], channel: Connection) -> None:
    producer = importlib.import_module(module).Producer(work, channel, **options)
    growth = _Growth()
    while True:
        producer.prepare(channel.recv())
        channel.send(growth.bytes())
        producer.serve()


def _consume(module: str, work: Work, options: dict[str, Any], channel: Connection, results: TextIO) -> None:
    consumer = importlib.import_module(module).Consumer(work, channel, **options)
    growth, numbers = _Growth(), itertools.count(1)
    for line in sys.stdin:
        seconds = []
        for number in itertools.islice(numbers, int(line)):
            channel.send(number)
            producers_growth = channel.recv()
            start = time.perf_counter()
            consumer.fetch(number)
            seconds.append(time.perf_counter() - start)
            consumer.check(number)
        print(json.dumps([seconds, [producers_growth, growth.bytes()]]), file=results, flush=True)


def main(module: str, work: str, options: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers' libraries print
    arguments = f"benchmarks.pairs.{module}", Work(*json.loads(work)), json.loads(options)
    mine, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=_produce, args=(*arguments, theirs), daemon=True).start()
    theirs.close()
    _consume(*arguments, mine, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
