"""This module puts a plan into words, a table and JSON."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from epd_operator.cli.output import columns
from epd_operator.cli.plan.machines import Machines
from epd_simulator.goodput import ATTAINMENT
from epd_simulator.planning.problem import Candidate, Problem
from epd_simulator.planning.search import Entry, Plan

_WIDTH = 116
_CLEAR_GAIN = 1.1
_HEADS = (
    "ENCODER",
    "PREFILL",
    "DECODE",
    "TENSOR",
    "GPUS",
    "GOODPUT",
    "GAIN",
    "SPLIT",
    "TTFT P90",
    "TPOT P90",
    "LIMITED BY",
)


@dataclass(frozen=True)
class Report:
    """A Report is a plan with all that it was made from."""

    problem: Problem
    plan: Plan
    machines: Machines
    load: str
    notes: list[str]

    @property
    def source(self) -> str:
        return f"Every figure is an estimate, simulated with timings from {self.machines.source}."

    @property
    def accelerators(self) -> str:
        return self._cards(self.problem.gpus, self.problem.encoder_gpus)

    def lines(self) -> Iterator[str]:
        slo, gigabits = self.problem.policy.slo, next(iter(self.problem.hardware.values())).gigabits
        targets = [f"{name} {_time(time)}" for name, time in (("TTFT", slo.ttft), ("TPOT", slo.tpot)) if time]
        yield f"Machines: {self.accelerators}, each with {gigabits:g} Gbit/s"
        yield from textwrap.wrap(f"Load:     {self.load}", _WIDTH, subsequent_indent=10 * " ")
        yield f"Targets:  {' and '.join(targets)}, for {ATTAINMENT:.0%} of requests"
        yield from ("", *columns(_HEADS, map(self._row, self.plan.entries)), "")
        yield from textwrap.wrap(self.verdict(), _WIDTH)
        yield from textwrap.wrap(self._fewest(), _WIDTH)
        yield ""
        legend = (
            "GOODPUT is the most requests a second within the targets, and SPLIT the share of those that the router "
            "splits. The latencies are at your load."
        )
        for note in f"{legend} {self.source}", *(f"note: {note}" for note in self.notes):
            yield from textwrap.wrap(note, _WIDTH)

    def figures(self) -> dict[str, object]:
        fewest = self.plan.fewest
        return {
            "candidates": [
                _counts(entry.candidate)
                | {
                    "goodput": _rounded(entry.measured.goodput),
                    "ttftP90": _rounded(entry.at_load.ttft),
                    "tpotP90": _rounded(entry.at_load.tpot),
                    "splitShare": entry.measured.met and _rounded(entry.measured.met.split),
                    "carriesLoad": entry.at_load.carries,
                    "limitedBy": self._limit(entry),
                }
                for entry in self.plan.entries
            ],
            "fewest": fewest and _counts(fewest),
            "verdict": f"{self.verdict()} {self._fewest()}".strip(),
            "rate": _rounded(self.problem.load.rate),
            "source": self.source,
            "notes": self.notes,
        }

    def verdict(self) -> str:
        best, plain = self.plan.entries[0], self.plan.plain.measured.goodput
        serves = f"{in_words(best.candidate)} can serve {_number(best.measured.goodput)} requests a second"
        if not best.measured.goodput:
            return f"No layout meets the targets at any rate: {self._out_of_reach()}."
        if best.candidate.is_plain:
            return f"Do not split: {serves}, and {self._why_not()}."
        if not plain:
            return f"Split: {serves}, and plain engines none."
        gain, extra = best.measured.goodput / plain, self.problem.encoder_gpus and best.candidate.layout.encoder
        lead = "Split" if gain >= _CLEAR_GAIN else "Split, for a small gain"
        return f"{lead}: {serves}, {gain:.2f} times what plain engines do{' without the encoders' if extra else ''}."

    def _why_not(self) -> str:
        if self.plan.is_tie:
            return "the best split is no better than the search's noise"
        return "no split serves more" if self.plan.could_split else "no split is possible on these machines"

    def _fewest(self) -> str:
        best, fewest = self.plan.entries[0], self.plan.fewest
        is_said = not best.measured.goodput or any(each.at_load.carries for each in self.plan.entries)
        short = "" if is_said else self._shortfall(best)
        if not fewest:
            return f"{short}No layout was found that carries your load." if best.measured.goodput else ""
        apart = fewest.layout.encoder if self.problem.encoder_gpus else 0
        return f"{short}Your load needs {self._cards(fewest.gpus - apart, apart)} at the fewest: {in_words(fewest)}."

    def _shortfall(self, best: Entry) -> str:
        at_load = best.at_load
        how = f", as the router would refuse {at_load.refused:.0%} of it" if at_load.strain <= 1 else ""
        return f"No layout of these machines carries your load{how}. "

    def _out_of_reach(self) -> str:
        slo, capacities = self.problem.policy.slo, self.problem.capacities
        usable = [each for size, each in capacities.items() if size <= self.problem.gpus]
        tpot, ttft = min(each.idle_tpot for each in usable), min(each.idle_ttft for each in usable)
        times = {"ttft": (ttft, slo.ttft, "to its first token"), "tpot": (tpot, slo.tpot, "for each token")}
        missed = {name: f"{_time(time)} {what}" for name, (time, most, what) in times.items() if most and time > most}
        if not missed:
            return "even at a low rate, the load's bursts or its largest requests are too much for these machines"
        larger = next((size for size, each in capacities.items() if each.is_quick_enough(slo)), None)
        cure = f", or plan for {larger} or more accelerators" if larger and larger > self.problem.gpus else ""
        fields = " and ".join(f"slo.{name}" for name in missed)
        return f"even alone, one request in ten takes over {' and '.join(missed.values())}; raise {fields}{cure}"

    def _row(self, entry: Entry) -> list[object]:
        plain, (goodput, met, _), at_load = self.plan.plain.measured.goodput, entry.measured, entry.at_load
        latencies = ["overload"] * 2 if at_load.is_overloaded else [_time(at_load.ttft), _time(at_load.tpot)]
        ratio, split = f"{goodput / plain:.2f}" if plain else None, met and f"{met.split:.0%}"
        counts = _counts(entry.candidate).values()
        return [*counts, f"{_number(goodput)}/s", ratio, split, *latencies, self._limit(entry)]

    def _limit(self, entry: Entry) -> str:
        return entry.measured.missed.limit if entry.measured.missed else "the time of one request alone"

    def _cards(self, gpus: int, apart: int | None) -> str:
        card, other = self.machines.card, self.machines.encoder_card
        main = f"{gpus} {card.name if card else 'of the learned accelerators'}"
        if other and apart:
            return f"{main} and {apart} {other.name}"
        return f"{main}, or {other.name} for encoders" if other and self.problem.encoder_gpus is None else main


def in_words(candidate: Candidate) -> str:
    (encoder, prefill, decode), tensor = candidate.layout, candidate.tensor
    engines = f"{prefill} prefill and {decode} decode" if prefill else f"{decode} {'decode' if encoder else 'plain'}"
    encoders = f"{encoder} encoder{'s' * (encoder > 1)}{', ' if prefill else ' and '}" if encoder else ""
    return f"{encoders}{engines} engine{'s' * (decode > 1)}{f' at tensor size {tensor}' * (tensor > 1)}"


def _counts(candidate: Candidate) -> dict[str, int]:
    return candidate.layout._asdict() | {"tensor": candidate.tensor, "gpus": candidate.gpus}


def _rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time(seconds: float) -> str:
    return f"{_number(seconds)}s" if seconds >= 1 else f"{_number(1000 * seconds)}ms"
