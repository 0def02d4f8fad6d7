"""This times `epd plan` on 16 GPUs, and compares its pick on 8 with the best that trying every layout finds.

The comparison draws other requests than the plan did, and simulates each layout whole, with no copies or thinning.
Each layout gets one trial at the goodput that the plan gave. The pick and the three that do best are then measured in
longer trials, or the best of so many would be the luckiest.

The comparison is for Qwen3-VL-8B on H100s at tensor sizes 1 to 8, and is simulated. In the mixed load only documents
miss, and on some layouts the share in time stays near 90% over a wide range of rates. The draw then moves a goodput by
up to a quarter, and can swap the best layouts. Trials that could tell those apart do not fit in a plan's two minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.grid.cells import DRAWS, SEED
from benchmarks.table import Cost, Paired
from epd_connector.contracts.router_config import Slo
from epd_simulator.cluster import Layout
from epd_simulator.estimates.cards import CARDS
from epd_simulator.estimates.roofline import estimate
from epd_simulator.estimates.shape import read_shape
from epd_simulator.hardware import Hardware
from epd_simulator.planning.problem import Candidate, Problem, Scale
from epd_simulator.planning.workers import Workers
from epd_simulator.router import Policy
from epd_simulator.workloads import Session, poisson
from rig.model_configs import QWEN3_VL_8B, QWEN3_VL_32B

RATES = {"chat": 200, "long text": 10, "documents": 4, "mixed": 20}
"""Those of the traces that a plan is given. Only the latencies and the fewest GPUs depend on them."""
FINALISTS, LONGER = 3, 2
TENSORS, GPUS = (1, 2, 4, 8), 8
CLOSE, SECONDS = 0.95, 120


@dataclass(frozen=True)
class GridLoad:
    name: str
    seed: int
    rate: float = 1
    longest: int = 1 << 16

    def sessions(self, count: int) -> Sequence[Session]:
        return poisson(DRAWS[self.name], count, self.seed)


def _plan(config: dict[str, object], gpus: int, tpot: str, load: str) -> tuple[dict[str, object], float]:
    """Run the command on a CSV of the load. Return its JSON and its seconds."""
    lines = ["seconds,text_tokens,image_tokens,output_tokens"]
    for session in GridLoad(load, SEED).sessions(6000):
        prompt, output = session.requests[0].prompt, session.requests[0].output
        items = [item.tokens for item in prompt.items]
        lines.append(f"{session.start / RATES[load]},{prompt.tokens - sum(items)},{' '.join(map(str, items))},{output}")
    spec = {"model": {"name": "qwen", "maxModelLen": 65_536}, "slo": {"ttft": "2s", "tpot": tpot}, "decode": {}}
    resource = {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "qwen"}, "spec": spec}
    files = {"cluster.json": json.dumps(resource), "config.json": json.dumps(config), "load.csv": "\n".join(lines)}
    argv = [Path(sys.executable).with_name("epd"), "plan", "cluster.json", "--gpu=h100", f"--gpus={gpus}"]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        start, options = time.monotonic(), ["--model-config=config.json", "--trace=load.csv", "--output=json"]
        done = subprocess.run([*argv, *options], cwd=folder, check=True, capture_output=True)
    return json.loads(done.stdout), time.monotonic() - start


def _every_layout(has_media: bool) -> Iterator[Candidate]:
    """Yield those that use every GPU. Without media, an encoder would be one GPU less."""
    for tensor in TENSORS:
        for engines in range(1 if has_media else GPUS // tensor, GPUS // tensor + 1):
            for prefill in range(engines):
                yield Candidate(Layout(GPUS - tensor * engines, prefill, engines - prefill), tensor)


def _against_every_layout(load: str) -> Paired:
    first = _plan(QWEN3_VL_8B, GPUS, "30ms", load)[0]["candidates"][0]
    pick = Candidate(Layout(first["encoder"], first["prefill"], first["decode"]), first["tensor"])
    hardware = {size: Hardware(estimate(read_shape(QWEN3_VL_8B), CARDS["h100"], size)) for size in TENSORS}
    problem, whole = Problem(hardware, GridLoad(load, SEED + 1000), Policy("auto", Slo(2, 0.03)), GPUS), Scale()
    others = [each for each in _every_layout(load in ("documents", "mixed")) if each != pick]
    with Workers(problem) as workers:
        trials = workers.map(Problem.trial, [(each, whole, first["goodput"]) for each in others])
    ranked = sorted(zip(trials, others, strict=True), key=lambda each: each[0].strain)
    finalists = [pick, *(candidate for _, candidate in ranked[:FINALISTS])]
    with Workers(replace(problem, lengthened=LONGER)) as workers:
        measured = workers.map(Problem.measure, [(each, whole, 0.97 * first["goodput"]) for each in finalists])
    ours, (most, best) = measured[0].goodput, max(zip((each.goodput for each in measured), finalists, strict=True))
    work = f"Simulated, {load}: the pick on {GPUS} GPUs, of {len(others) + 1} layouts"
    return Paired(work, f"{pick}, {ours:.1f} req/s", f"{best}, {most:.1f} req/s", ours / most, CLOSE)


def _rows() -> Iterator[Cost | Paired]:
    for name, config, tpot in ("8B", QWEN3_VL_8B, "30ms"), ("32B", QWEN3_VL_32B, "50ms"):
        for load in RATES:
            seconds = _plan(config, 16, tpot, load)[1]
            yield Cost(f"A plan for 16 GPUs: Qwen3-VL-{name}, {load}", "s", seconds, "target", SECONDS, SECONDS)
    yield from map(_against_every_layout, RATES)


def run() -> list[Cost | Paired]:
    rows = []
    for row in _rows():
        print(*row.cells(), sep=" | ", file=sys.stderr)
        rows.append(row)
    return rows
