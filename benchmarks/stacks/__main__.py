"""python -m benchmarks.stacks FILE --proxy disagg_epd_proxy.py, with `tests` on PYTHONPATH and `vllm` on PATH."""

import argparse
import asyncio
import json
import signal
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from benchmarks.stacks.audit import audited
from benchmarks.stacks.client import Client
from benchmarks.stacks.results import Results
from benchmarks.stacks.servers import PLAIN, Servers, Stack
from benchmarks.stacks.workloads import WORKLOADS

SHARE_OF_EQUAL_ANSWERS = 0.75
"""Rounding differs with a batch's shape, and can swap two tokens that are nearly as likely."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", help="an EPDCluster with all three pools, whose model takes four images")
    parser.add_argument("--proxy", required=True, help="disagg_epd_proxy.py, from the examples in vLLM's source")
    parser.add_argument("--no-rewrite", action="store_true", help="the proxy's flag, for models that need raw media")
    parser.add_argument("--together", action="store_true", help="keep all stacks up, and alternate them by request")
    parser.add_argument("--rounds", type=int, default=3, help="at least 2; without --together, each restarts them")
    parser.add_argument("--alone", type=int, default=20, help="requests for time to first token, a workload and round")
    parser.add_argument("--load", type=int, default=100, help="requests for throughput, a workload and round")
    parser.add_argument("--clients", type=int, default=16, help="how many of those are sent at once")
    parser.add_argument("--output", type=Path, default=Path("build/serving"), help="for the logs and results.json")
    options = parser.parse_args()
    if options.rounds < 2 or min(options.alone, options.load, options.clients) < 1:
        parser.error("a spread needs two rounds, and each a request and a client")
    return options


def _rotated(items: Sequence, by: int) -> list:
    return [*items[by % len(items) :], *items[: by % len(items)]]


class Comparison:
    def __init__(self, client: Client, options: argparse.Namespace) -> None:
        self._client, self._options = client, options
        self.results = Results()
        self._answers: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)

    async def warm_up(self, stack: Stack) -> None:
        for workload in WORKLOADS:
            await self._client.requests_a_second(stack, workload.sample(2, "warm-up")[:2], clients=2)

    async def round(self, stacks: Sequence[Stack], number: int) -> None:
        client, options = self._client, self._options
        print(f"Round {number + 1} of {options.rounds}: {', '.join(one.name for one in stacks)}", file=sys.stderr)
        for workload in WORKLOADS:
            for index, question in enumerate(workload.sample(options.alone, f"alone {number}")):
                for stack in _rotated(stacks, number + index):
                    answer = await client.alone(stack, question)
                    self.results.first_token_ms[workload.name][stack.name].append(answer.ttft * 1000)
                    self._answers[workload.name, stack.name].append((answer.prompt_len, answer.generated_text))
            questions = workload.sample(options.load, f"load {number}")
            for stack in _rotated(stacks, number):
                rate = await client.requests_a_second(stack, questions, options.clients)
                self.results.requests_a_second[workload.name][stack.name].append(rate)

    def check_responses(self) -> None:
        for (workload, stack), answers in self._answers.items():
            pairs = list(zip(answers, self._answers[workload, PLAIN], strict=True))
            if any(own[0] != plain[0] for own, plain in pairs):
                sys.exit(f"{stack}, {workload}: a prompt has another length than on the plain server")
            if (equal := sum(own == plain for own, plain in pairs)) < SHARE_OF_EQUAL_ANSWERS * len(pairs):
                sys.exit(f"{stack}, {workload}: only {equal} of {len(pairs)} answers are the plain server's")


async def compare(servers: Servers, options: argparse.Namespace) -> Comparison:
    starts, rounds = [servers.plain, servers.example, servers.ours], range(options.rounds)
    apart = [([start], [number]) for number in rounds for start in _rotated(starts, number)]
    model = servers.cluster.spec.model
    # vLLM's server drops an idle connection after 5 s, which fails a request that is sent just then.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2), timeout=aiohttp.ClientTimeout(total=900)
    ) as session:
        comparison = Comparison(Client((model.served_names or [model.name])[0], session), options)
        for group, numbers in [(starts, rounds)] if options.together else apart:
            with ExitStack() as running:
                stacks = [running.enter_context(start()) for start in group]
                for stack in stacks:
                    await comparison.warm_up(stack)
                    running.enter_context(audited(stack))
                for number in numbers:
                    await comparison.round(stacks, number)
    return comparison


def main() -> None:
    options = arguments()
    servers = Servers(options.file, [options.proxy, *(["--no-rewrite"] * options.no_rewrite)], options.output)
    if options.together and servers.device != "cpu":
        sys.exit("--together is for CPUs: each stack would take the same accelerators")
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: sys.exit("Stopped"))  # which stops the servers, also while they start
    comparison = asyncio.run(compare(servers, options))
    (options.output / "results.json").write_text(json.dumps(vars(comparison.results)))
    comparison.results.show(servers.cluster.spec.model.name.rpartition("/")[2])
    comparison.check_responses()


if __name__ == "__main__":
    main()
