"""This is a row of the table that compares two rankings of the policies."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

TIE = 0.05
"""Two policies are level if a figure differs by less than this share."""


@dataclass(frozen=True)
class Order:
    """This compares how timed engines and the simulator rank the policies. They disagree only if a pair is reversed."""

    work: str
    timed: Mapping[str, float]
    simulated: Mapping[str, float]
    """In both, less is better."""

    @property
    def met(self) -> bool:
        pairs = itertools.permutations(self.timed, 2)
        return not any(_beats(self.timed, one, two) and _beats(self.simulated, two, one) for one, two in pairs)

    def cells(self) -> list[str]:
        verdict = f"no pair reversed: {'met' if self.met else 'MISSED'}"
        return [self.work, _ranking(self.simulated), f"timed, {_ranking(self.timed)}", "", verdict]


def _beats(figures: Mapping[str, float], one: str, other: str) -> bool:
    return figures[one] * (1 + TIE) < figures[other]


def _ranking(figures: Mapping[str, float]) -> str:
    names = sorted(figures, key=figures.__getitem__)
    pairs = itertools.pairwise(names)
    return names[0] + "".join(f" {'>' if _beats(figures, one, two) else '='} {two}" for one, two in pairs)
