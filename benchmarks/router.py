"""This measures the router's CPU time beside two other routers', its memory, and a probe's latency under load."""

import json
import subprocess
import sys

from benchmarks.routers.entrants import EXAMPLE, OURS, RUST
from benchmarks.table import Cost, Share
from rig.namespace import private_network

TARGETS = {("text", EXAMPLE): 0.6, ("image", EXAMPLE): 0.6, ("image", RUST): 1.0}
WORK = {"text": "CPU time for a text request", "image": "CPU time for one with a 200 KB image"}


def run() -> list[Share | Cost]:
    with private_network() as network:
        argv = network.inside([sys.executable, "-m", "benchmarks.routers"])
        figures = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
    (idle_memory, memory), (idle_health, health) = figures["memory"], figures["health"]
    (among_few, among_many), (with_journal, without) = figures["choosing"], figures["tokens"]
    return [
        *(
            Share(WORK[work], "ms", times[OURS], peer, times[peer], TARGETS.get((work, peer)))
            for work, times in figures["cpu"].items()
            for peer in (EXAMPLE, RUST)
        ),
        Share("CPU time for a streamed token", "µs", with_journal, "ours with no journal", without, 1.3),
        Cost("CPU time for a text, with auto and 32 engines a pool", "ms", among_many, "with one", among_few, 1),
        Cost("Memory with 1,000 streams, each of an image", "MiB", memory, "before them", idle_memory, 300),
        Cost("Slowest /health while 50 MiB bodies arrive", "ms", health, "when idle", idle_health, 100),
    ]
