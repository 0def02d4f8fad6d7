"""python -m hack.demo local|cluster, from the checkout's root, with `tests` on the path."""

import argparse
import contextlib
import signal
import sys
import time
from pathlib import Path

import yaml
from hack.demo import report
from hack.demo.image import draw_house

from rig.asking import Endpoint, question
from rig.engine import engine_environment
from rig.installed import Applied, node_with_operator
from rig.kube import ClusterError
from rig.paths import VENV
from rig.run import Run, free_port

EXAMPLE = Path("examples/smolvlm-cpu.yaml")
IMAGE = Path("build/demo.png")
QUESTION = "Describe this picture in one sentence."
START_TIMEOUT = 900
_START = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", flush=True)


@contextlib.contextmanager
def as_processes(resource):
    say(f"epd run {EXAMPLE} (the three engines take a minute or two to start)")
    with Run([VENV / "bin" / "epd", "run", EXAMPLE, "--port", str(free_port())], engine_environment()) as run:
        try:
            run.until(_relay_until_serving(run), "the engines", START_TIMEOUT)
            yield Endpoint(run.until_serving())
        finally:
            say("Stopping the engines")


def _relay_until_serving(run):
    shown = []

    def is_serving():
        progress = [line for line in run.output.splitlines() if line.startswith("epd: ")]
        for line in progress[len(shown) :]:
            shown.append(line)
            say(line)
        return any(line.startswith("epd: serving on") for line in shown)

    return is_serving


@contextlib.contextmanager
def as_pods(resource):
    with node_with_operator(say) as cluster:
        try:
            say(f"kubectl apply -f {EXAMPLE}")
            applied = Applied(cluster, resource)
            say(f"kubectl wait --for=condition=Ready epdcluster/{applied.name}")
            applied.wait_until_ready(say)
            print("\n" + cluster.kubectl("get", "epdclusters,pods").stdout)
            say(f"kubectl get secret {applied.name}-api-key (the key that the request sends)")
            with applied.service() as endpoint:
                yield endpoint
        finally:
            say("Throwing the node away")


def main():
    places = {"local": as_processes, "cluster": as_pods}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("place", choices=places)
    serve = places[parser.parse_args().place]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    resource = yaml.safe_load(EXAMPLE.read_text())
    draw_house(IMAGE)
    request = question(IMAGE.read_bytes(), QUESTION, model=resource["spec"]["model"]["name"], max_tokens=48)
    try:
        with serve(resource) as endpoint:
            print(f"\nImage:    {IMAGE}\nQuestion: {QUESTION}", flush=True)
            report.show(endpoint.ask(request))
    except (AssertionError, ClusterError, OSError, report.NotDisaggregated) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        say("Stopped")
        sys.exit(128 + signal.SIGINT)
    say("Done")


if __name__ == "__main__":
    main()
