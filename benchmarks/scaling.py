"""Draws the simulated day of an autoscaled pool: `PYTHONPATH=tests .venv/bin/python -m benchmarks.scaling`."""

import itertools

from matplotlib.figure import Figure

from benchmarks.plot import BLUE, GREY, save
from rig import day
from rig.paths import CHECKOUT


def draw(moments: list[day.Moment]) -> Figure:
    figure = Figure(figsize=(7, 4.8), layout="constrained")
    arrivals, work, pods = figure.subplots(3, sharex=True)
    spans = [list(its) for _, its in itertools.groupby(moments, lambda one: one.time // 240)]
    hours = [span[0].time / day.HOUR for span in spans]
    arrivals.plot(hours, [max(one.arrivals for one in span) for span in spans], color=BLUE)
    work.plot(hours, [max(one.work for one in span) for span in spans], color=BLUE, label="in flight")
    work.plot(hours, [max(one.queued for one in span) for span in spans], color=GREY, label="of those, queued")
    steps = [next(its) for _, its in itertools.groupby(moments, lambda one: (one.replicas, one.ready))] + moments[-1:]
    hours = [one.time / day.HOUR for one in steps]
    pods.step(hours, [one.replicas for one in steps], where="post", color=GREY, label="asked for")
    pods.step(hours, [one.ready for one in steps], where="post", color=BLUE, label="ready")
    for panel, title in (arrivals, "New requests a second"), (work, "Requests, most in 4 minutes"), (pods, "Pods"):
        panel.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    for panel in work, pods:
        panel.legend(loc="upper left", frameon=False)
    pods.set(xlabel="hour", xlim=(0, 24), xticks=range(0, 25, 4), yticks=range(0, 9, 4))
    return figure


def main() -> None:
    moments = day.simulate(seed=0)
    save(draw(moments), CHECKOUT / "docs/scaling.svg")
    pairs = list(itertools.pairwise(moments))
    changes = sum(was.replicas != now.replicas for was, now in pairs)
    pod_hours = sum(was.replicas * (now.time - was.time) for was, now in pairs) / day.HOUR
    print(f"{changes} changes, at most {max(one.replicas for one in moments)} pods, {pod_hours:.0f} pod-hours")


if __name__ == "__main__":
    main()
