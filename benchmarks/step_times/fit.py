"""`PYTHONPATH=tests python -m benchmarks.step_times.fit` prints the constants of `estimates/efficiencies.py`.

For each fitted card, Gauss-Newton steps minimize the squared logarithms of our times over aisimulate's. It sees only
the fitted models. A weak pull towards the starting values settles the constants that the tables say little about.
"""

from dataclasses import replace

import numpy as np

from benchmarks.step_times.cases import FITTED_CARDS, FITTED_MODELS
from benchmarks.step_times.points import Point, by_engine, read_points
from epd_simulator.estimates.cards import CARDS
from epd_simulator.estimates.efficiencies import Efficiency
from epd_simulator.estimates.roofline import estimate
from epd_simulator.estimates.shape import Shape

ROUNDS, PULL, NUDGE, LONGEST_STEP = 10, 0.15, 1e-4, 0.5
OUTLIER = 0.15
"""A larger error counts by its size and not by its square, so that one untuned kernel does not move the rest."""
START = np.log(Efficiency())


def fit(card: str, shapes: dict[str, Shape], points: list[Point]) -> Efficiency:
    names = {subject.name for subject in FITTED_MODELS}
    engines = by_engine(point for point in points if point.card == card and point.model in names)

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        tried, ratios = replace(CARDS[card], efficiency=Efficiency(*np.exp(logarithms).tolist())), []
        for (name, _, tensor), steps in engines.items():
            model = estimate(shapes[name], tried, tensor)
            ratios += [step.ratio(model) for step in steps]
        errors = np.log(ratios)
        return np.concatenate([errors / (1 + (errors / OUTLIER) ** 2) ** 0.25, PULL * (logarithms - START)])

    best = START
    for _ in range(ROUNDS):
        errors = residuals(best)
        slopes = np.array([(residuals(best + nudge) - errors) / NUDGE for nudge in NUDGE * np.eye(len(best))])
        step = np.linalg.lstsq(slopes.T, -errors)[0]
        best = best + step * min(1, LONGEST_STEP / np.abs(step).max())
    return Efficiency(*(float(f"{value:.3g}") for value in np.exp(best)))


def main() -> None:
    shapes, points = read_points()
    for card, generation in FITTED_CARDS.items():
        print(f"{generation} = {fit(card, shapes, points)}")


if __name__ == "__main__":
    main()
