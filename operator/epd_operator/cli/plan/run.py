"""This module takes a plan from the command's arguments to its output."""

import json
from concurrent.futures import BrokenExecutor
from pathlib import Path

import typer

from epd_connector.contracts.router_config import Slo, Split
from epd_operator.api.cluster import Spec
from epd_operator.cli.inputs import load
from epd_operator.cli.output import BAD_CALL, BAD_RESOURCE, fail, file_name, say
from epd_operator.cli.plan.loads import read_load
from epd_operator.cli.plan.machines import read_machines
from epd_operator.cli.plan.options import Options, Output
from epd_operator.cli.plan.report import Report
from epd_operator.cli.plan.resource import Resource
from epd_operator.documents import dump_documents
from epd_simulator.planning.problem import Problem
from epd_simulator.planning.search import Search
from epd_simulator.planning.workers import Workers
from epd_simulator.router import Policy

_USUAL_SLO = Slo(ttft=2, tpot=0.05)
_FOR_AN_API_SERVER = 300
"""Requests a second, at the 3 ms that each is assumed to take."""
_PLOTS = (".svg", ".png", ".pdf")


def run(options: Options) -> None:
    try:
        _run(options)
    except BrokenExecutor:
        fail(BAD_CALL, "a process of the simulation was killed; is this machine short of memory?")


def _run(options: Options) -> None:
    _check(options)
    inputs = load([options.file])
    spec = inputs.only_cluster(options.file, "epd plan sizes one").spec
    machines, notes = read_machines(options, spec), list[str]()
    requests, description = read_load(options, spec, machines.most_tokens, notes)
    hardware = machines.fitting(requests, notes)
    resource = Resource(inputs.bodies[0], spec, slo := _slo(spec, notes), machines)
    roles = resource.possible_pools(min(hardware), notes if options.gpus > 1 or options.encoder_gpus else [])
    problem = Problem(hardware, requests, Policy(_split(spec, notes), slo), options.gpus, options.encoder_gpus, roles)
    with Workers(problem) as workers:
        search = Search(problem, workers, lambda step: say(f"{step} ..."))
        report = Report(problem, plan := search.run(), machines, description, notes)
        best = plan.entries[0]
        if best.measured.goodput > _FOR_AN_API_SERVER * sum(best.candidate.layout[1:]):
            notes.append("At this rate vLLM's API server is probably the limit, and its CPU time is not simulated.")
        if options.plot and best.measured.goodput:
            from epd_operator.cli.plan.plot import draw

            entries = [entry for entry in plan.entries if entry.measured.goodput]
            draw(report, entries, search.curves(entries), options.plot)
        elif options.plot:
            notes.append("Nothing is plotted, as no rate meets the targets.")
    if options.output is Output.JSON:
        typer.echo(json.dumps(report.figures(), indent=2))
    elif options.output is Output.TABLE:
        for line in report.lines():
            say(line, err=False)
    elif not best.measured.goodput:
        fail(BAD_RESOURCE, report.verdict())
    else:
        document = resource.filled(best, notes)
        for line in report.lines():
            say(line)
        typer.echo(dump_documents([document]), nl=False)


def _check(options: Options) -> None:
    """Refuse what would otherwise fail only after the search, or be read twice."""
    if [options.file, options.trace, options.timings, options.model_config].count("-") > 1:
        fail(BAD_CALL, "only one file can be standard input; save the other")
    if options.plot and Path(options.plot).suffix.lower() not in _PLOTS:
        fail(BAD_CALL, f"--plot must end in {', '.join(_PLOTS)}")
    if options.plot and not Path(options.plot).parent.is_dir():
        fail(BAD_CALL, f"cannot write {file_name(options.plot)}: its folder does not exist")


def _split(spec: Spec, notes: list[str]) -> Split:
    if spec.router.split == "auto" and not all(spec.router.fallback.model_dump().values()):
        notes.append("router.fallback keeps the router from skipping a pool, so split: always is simulated.")
        return "always"
    return spec.router.split


def _slo(spec: Spec, notes: list[str]) -> Slo:
    if spec.slo.ttft or spec.slo.tpot:
        return Slo(spec.slo.ttft, spec.slo.tpot)
    notes.append("The resource has no spec.slo, so the targets are assumed.")
    return _USUAL_SLO
