"""Freezes, drains and kills decode engines under open streams, which must all end as an undisturbed run's did."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil
from hack.soak.questions import NEAR_TIE

from rig.asking import CHAT, question
from rig.images import noise
from rig.run import is_alive
from rig.stack import START_TIMEOUT, TINY_QWEN, Recipe
from rig.wait import until

STREAMS = 72
"""For each of the three faults."""
LASTS = 30
"""About so many seconds for a stream, on any machine. A drain leaves alone those that end within five."""
FEWEST_TOKENS, MOST_TOKENS = 60, 800
RECIPE = Recipe(TINY_QWEN, ("encoder", "decode"), (f"--max-num-seqs={2 * STREAMS}",), {"decode": {"replicas": 2}})


@dataclass
class Stream:
    asked: dict
    chunks: list = field(default_factory=list)
    times: list = field(default_factory=list)
    is_done: bool = False

    def read(self, router):
        with router.sending(CHAT, self.asked) as call:
            self.times.append(time.monotonic())
            for line in call.getresponse():
                if line.startswith(b"data: {"):
                    self.chunks.append(json.loads(line[6:]))
                    self.times.append(time.monotonic())
                self.is_done |= line == b"data: [DONE]\n"

    @property
    def is_whole(self):
        if not self.is_done or any("error" in chunk for chunk in self.chunks):
            return False
        ids = {(chunk["id"], chunk["created"]) for chunk in self.chunks}
        counts = len(self.tokens), self.chunks[-1]["usage"]["completion_tokens"]
        return set(counts) == {self.asked["max_tokens"]} and len(ids) == 1

    @property
    def tokens(self):
        choices = (choice for chunk in self.chunks for choice in chunk["choices"])
        return [token for choice in choices for token in (choice["logprobs"] or {"content": []})["content"]]

    @property
    def text(self):
        return "".join(choice["delta"].get("content") or "" for chunk in self.chunks for choice in chunk["choices"])

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self.times[1:]))

    def compared_with(self, calm):
        for ours, theirs in zip(self.tokens, calm.tokens, strict=True):
            if ours["token"] != theirs["token"]:
                first, second = theirs["top_logprobs"]
                return "near tie" if first["logprob"] - second["logprob"] <= NEAR_TIE else "wrong"
            if abs(ours["logprob"] - theirs["logprob"]) > NEAR_TIE:
                return "wrong"
        return "equal" if self.text == calm.text else "wrong"


def _asked(number, tokens):
    image = [noise(f"stream {number % 12}", (112, 112))] if number % 2 else []
    fields = {"stream": True, "stream_options": {"include_usage": True}, "top_logprobs": 2, "ignore_eos": True}
    return question(f"Story {number}:", *image, max_tokens=tokens, **fields)


@contextmanager
def _open_streams(router, count, tokens):
    """Yield them once all have begun, and wait for their ends afterwards."""
    streams = [Stream(_asked(number, tokens)) for number in range(count)]
    with ThreadPoolExecutor(count) as clients:
        reading = [clients.submit(stream.read, router) for stream in streams]
        until(lambda: all(len(stream.chunks) > 3 for stream in streams), "every stream to begin", 300)
        yield streams
    for each in reading:
        each.result()


class Pods:
    """The list of pods for a router of our own, in which the soak plays the kubelet and the API server."""

    def __init__(self, stack, file):
        environment = psutil.Process(stack.run.starts("test-router-0")[-1][1]).environ()
        self._all_ready, self.file = Path(environment["EPD_PODS_FILE"]).read_text(), file
        self.publish()

    def publish(self, unready=None, terminating=None):
        pods = json.loads(self._all_ready)
        for pod in pods["items"]:
            if pod["metadata"]["name"] == unready:
                pod["status"]["conditions"] = []
            if pod["metadata"]["name"] == terminating:
                pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        (draft := self.file.with_suffix(".new")).write_text(json.dumps(pods))
        draft.replace(self.file)


def soak(stack, folder):
    """Yields each demand, and whether it was met."""
    pods, (first, second) = Pods(stack, folder / "pods.json"), stack.pools["decode"]
    with stack.another_router(pods_file=pods.file) as router:

        def moved(reason):
            return int(router.metric("epd_router_migrations_total", reason=reason, outcome="continued"))

        def rejoin():
            joined = router.log().count(" joined at ")
            pods.publish()
            until(lambda: router.log().count(" joined at ") > joined, "the pod to join again")

        def judged(fault, streams, open_then, reason):
            whole = [one.compared_with(other) for one, other in zip(streams, calm, strict=True) if one.is_whole]
            yield (
                f"{fault}: {open_then} streams were open, and {moved(reason)} moved",
                open_then == STREAMS and moved(reason),
            )
            yield f"{fault}: {len(whole)} ended whole, with one id and true usage", len(whole) == STREAMS
            yield f"{fault}: {whole.count('equal')} equal, {whole.count('near tie')} near ties", "wrong" not in whole

        with _open_streams(router, STREAMS, FEWEST_TOKENS) as brief:
            start = time.monotonic()
        each = (max(one.times[-1] for one in brief) - start) / FEWEST_TOKENS
        tokens = max(2 * FEWEST_TOKENS, min(MOST_TOKENS, round(LASTS / each)))
        with _open_streams(router, STREAMS, tokens) as calm:
            encoded = stack.encoder.images_seen()

        with _open_streams(router, STREAMS, tokens) as streams, second.frozen():
            open_then = sum(not one.is_done for one in streams)
            pods.publish(unready=second.pod)
            start = time.monotonic()
            until(lambda: "has left and is silent" in router.log(), "the frozen pod's calls to end", 300)
            held = time.monotonic() - start
            until(lambda: all(one.is_done for one in streams), "the streams to end", 300)
        yield from judged("freeze", streams, open_then, "stalled")
        yield f"the frozen pod held its calls for {held:.1f} s after it left the ready set", held <= 5
        rejoin()

        with _open_streams(router, STREAMS, tokens) as streams:
            open_then, pid = sum(not one.is_done for one in streams), second.pid
            pods.publish(terminating=second.pod)
            until(lambda: " left" in router.log().rpartition(" joined at ")[2], "the pod to leave")
            os.kill(pid, signal.SIGTERM)
            until(lambda: "engine client stopped" in stack.run.log(second.pod) or not is_alive(pid), "its drain", 300)
            still_open = sum(not one.is_done for one in streams)
        yield from judged("drain", streams, open_then, "drain")
        yield f"the drain ended with {still_open} streams still open", still_open > STREAMS // 2
        until(lambda: second.pid != pid and second.responds(), "a restart", START_TIMEOUT)
        rejoin()

        with _open_streams(router, STREAMS, tokens) as streams:
            open_then = sum(not one.is_done for one in streams)
            first.kill()
        yield from judged("kill", streams, open_then, "connection_lost")
        pause, prefill = max(one.longest_pause for one in streams), max(one.times[1] - one.times[0] for one in calm)
        yield (
            f"the longest pause was {pause:.1f} s; the calm streams began within {prefill:.1f} s",
            pause <= prefill + 1,
        )
        again = stack.encoder.images_seen() - encoded + int(second.recomputed())
        yield f"{again} images were encoded again", not again
        with suppress(AssertionError):
            until(lambda: not second.held(), "the last engine to hold nothing")
        yield "no request, block or lease is held", not (second.held() or stack.encoder.held())
