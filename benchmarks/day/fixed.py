"""This finds the smallest layout that serves a day well enough without ever changing."""

import functools
import math
from collections.abc import Sequence

from benchmarks.day.traffic import Day, Sample
from epd_simulator.cluster import Layout

_EASY, _EASY_IN_A_ROW = 0.99, 3


@functools.cache
def _met(day: Day, time: float, layout: Layout) -> float:
    return day.serve(time, layout).met


def serves(day: Day, layout: Layout, share: float) -> bool:
    """Return whether so many requests meet the targets. Past a few easy moments, all lighter ones count as perfect."""

    def work(sample: Sample) -> float:
        return day.rate(sample.time) * (0.03 + day.documents(sample.time))  # a document is some 30 chat requests

    may_miss, easy = (1 - share) * sum(sample.requests for sample in day.samples), 0
    for sample in sorted(day.samples, key=work, reverse=True):
        may_miss -= (1 - (met := _met(day, sample.time, layout))) * sample.requests
        easy = (easy + 1) * (met >= _EASY)
        if may_miss < 0 or easy == _EASY_IN_A_ROW:
            break
    return may_miss >= 0


def smallest(day: Day, shapes: Sequence[Layout], share: float, guess: int) -> Layout:
    """Return it, among the layouts with the proportions of one of the shapes."""

    def at(gpus: int) -> Layout | None:
        return next((layout for shape in shapes if serves(day, layout := _like(shape, gpus), share)), None)

    while not (found := at(guess)):
        guess += 1
    while smaller := at(sum(found) - 1):
        found = smaller
    return found


def _like(shape: Layout, gpus: int) -> Layout:
    encoder, decode = round(shape.encoder * gpus / sum(shape)), math.floor(shape.decode * gpus / sum(shape) + 0.5)
    return Layout(encoder, gpus - encoder - decode, decode) if shape.prefill else Layout(encoder, 0, gpus - encoder)
