"""This checks `epd plan`. PARTS picks among its parts, as in `search,learned`."""

import os

from benchmarks.plans import learned, search
from benchmarks.step_times import check
from benchmarks.table import Cost, Paired

PARTS = {"steps": check.run, "search": search.run, "learned": learned.run}


def run() -> list[Cost | Paired]:
    return [row for name in (os.environ.get("PARTS") or ",".join(PARTS)).split(",") for row in PARTS[name]()]
