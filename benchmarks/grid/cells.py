"""A cell is one fleet under one load. This has the grid, and measures a policy's goodput in a cell."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.grid.baselines import policy
from epd_connector.contracts.router_config import Slo
from epd_simulator import traces, workloads
from epd_simulator.cluster import Cluster, Layout
from epd_simulator.goodput import COUNTED, Window, goodput, strain
from epd_simulator.hardware import Hardware
from epd_simulator.workloads import Conversation, Session, Sizes
from rig.qwen3_vl import QWEN3_VL_4B, QWEN3_VL_8B, QWEN3_VL_32B

SEED = int(os.environ.get("SEED") or 1)
FEWEST_REQUESTS = 1500
SHORTEST_TRIAL = 20
PHASE = 300
"""These two are seconds."""

CHAT, LONG_TEXT, DOCUMENTS = Sizes(500, 200), Sizes(8000, 200), Sizes(200, 100, (4, 8), 2040)
DRAWS: dict[str, workloads.Draw] = {
    "chat": CHAT,
    "long text": LONG_TEXT,
    "documents": DOCUMENTS,
    "mixed": workloads.mixture({CHAT: 0.8, DOCUMENTS: 0.2}),
    "screen agent": Conversation(turns=10, text=100, image_tokens=880, output=100),
}
BETWEEN_TURNS = 3
TRACES = {"ServeGen": "servegen*.csv", "Mooncake": "mooncake*.jsonl"}
PHASES = ("chat", "documents", "long text")
MEDIA_HEAVY = ("documents", "mixed")


@dataclass(frozen=True)
class Fleet:
    number: int
    hardware: Hardware
    gpus: int
    tpot: float

    def __str__(self) -> str:
        return f"{self.hardware.model.name}, {self.gpus} H100, {self.hardware.gigabits:g} Gbit/s"

    @property
    def plain(self) -> Layout:
        return Layout(0, 0, self.gpus // self.hardware.model.gpus)

    def layouts(self) -> list[Layout]:
        """Return every layout with a prefill pool, or with encoders, that uses all the GPUs."""
        each, whole = self.hardware.model.gpus, self.plain.decode
        pairs = itertools.product(range(whole), range(1, whole + 1))
        return [Layout((whole - p - d) * each, p, d) for p, d in pairs if p + d <= whole and d < whole]

    def without_encoders(self, layout: Layout) -> Layout:
        return Layout(0, layout.prefill + layout.encoder // self.hardware.model.gpus, layout.decode)

    def with_media_time(self, milliseconds: float) -> "Fleet":
        return replace(self, hardware=replace(self.hardware, media_time=milliseconds / 1000))


FLEETS = (
    Fleet(1, Hardware(QWEN3_VL_4B), 8, 0.03),
    Fleet(2, Hardware(QWEN3_VL_8B), 8, 0.03),
    Fleet(3, Hardware(QWEN3_VL_32B), 16, 0.05),
    Fleet(4, Hardware(QWEN3_VL_8B, gigabits=25), 8, 0.03),
)


def trace_files() -> dict[str, Path]:
    """Return the traces that are in the folder which TRACES names."""
    folder = os.environ.get("TRACES")
    return {name: file for name, pattern in TRACES.items() if folder for file in Path(folder).glob(pattern)}


def slo_of(fleet: Fleet, load: str) -> Slo:
    return Slo(10 if load == "Mooncake" else 2, fleet.tpot)


def sessions_of(load: str, requests: int) -> Sequence[Session]:
    """Return a load's first sessions, so every policy meets the same luck. Mooncake's caches need all of its trace."""
    if load in TRACES:
        return _read_trace(load)[: None if load == "Mooncake" else requests]
    drawn = _draw(load, 1 << requests.bit_length())
    return drawn[: requests // len(drawn[0].requests)]


@functools.cache
def _read_trace(load: str) -> Sequence[Session]:
    return read_sessions(trace_files()[load])


def read_sessions(file: Path) -> Sequence[Session]:
    with file.open("rb") as stream:
        rows = traces.read_trace(stream)
    return traces.sessions_of(rows, len(rows))


@functools.cache
def _draw(load: str, requests: int) -> Sequence[Session]:
    return workloads.poisson(DRAWS[load], requests, SEED, BETWEEN_TURNS)


def trial_size(load: str, rate: float) -> int:
    """Return how many requests a trial has. Conversations take half a minute to reach their full rate."""
    return max(FEWEST_REQUESTS, round(rate * SHORTEST_TRIAL * (3.5 if load == "screen agent" else 1)))


def trial(fleet: Fleet, load: str, layout: Layout, name: str, rate: float) -> float:
    """Return a policy's strain at one rate."""
    slo, counted = slo_of(fleet, load), [Window(0.5, 0.9)] if load == "screen agent" else COUNTED
    cluster = Cluster(fleet.hardware, layout, policy(name, slo), SEED)
    return strain(cluster, sessions_of(load, trial_size(load, rate)), rate, slo, counted)


def measure(fleet: Fleet, load: str, layout: Layout, name: str, guess: float) -> float:
    """Return a policy's goodput in requests a second."""
    return goodput(functools.partial(trial, fleet, load, layout, name), guess)


def measure_shifting(fleet: Fleet, layout: Layout, name: str, capacity: Mapping[str, float], guess: float) -> float:
    """Return a policy's goodput as the share of each phase's `capacity` that it carries.

    The chat phase would have up to 200,000 requests. So only its end is run, and each request there counts for more.
    """
    slo, lengths = slo_of(fleet, "shifting"), (SHORTEST_TRIAL, PHASE, PHASE)
    filled, shift = (seconds / sum(lengths) for seconds in (SHORTEST_TRIAL / 4, SHORTEST_TRIAL))
    counted = Window(filled, shift, PHASE / (0.75 * SHORTEST_TRIAL)), Window(shift, 1.0)

    def trial_at(share: float) -> float:
        sessions = [
            Session(start + each.start / (share * capacity[load]), each.requests)
            for load, length, start in zip(PHASES, lengths, itertools.accumulate(lengths, initial=0), strict=False)
            for each in sessions_of(load, round(1.5 * length * capacity[load]))
            if each.start < length * share * capacity[load]
        ]
        return strain(Cluster(fleet.hardware, layout, policy(name, slo), SEED), sessions, 1.0, slo, counted)

    return goodput(trial_at, guess)
