"""Prints an answer with what its headers say about the way it took."""

import re
import textwrap

DISAGGREGATED = {"encode": "remote", "prefill": "remote"}
ROWS = {
    "encode": "encode",
    "embeddings": "  embeddings to prefill",
    "prefill": "prefill",
    "kv": "  KV cache to decode",
    "decode": "decode",
}
_TIMING = re.compile(r'(\w+);dur=([\d.]+)(?:;desc="(\d+) bytes")?')


class NotDisaggregated(Exception):
    """A fallback gives the right answer too, so the answer alone shows nothing."""


def show(answer):
    timings = {name: rest for name, *rest in _TIMING.findall(answer.headers.get("Server-Timing", ""))}
    print(textwrap.fill(answer.text.strip(), 100, initial_indent="Answer:   ", subsequent_indent=" " * 10))
    print(f"Route:    {answer.headers['x-epd-route']}\n")
    for name, label in ROWS.items():
        if name in timings:
            milliseconds, size = timings[name]
            print(f"  {label:24}{float(milliseconds):10,.1f} ms" + (f"{int(size):14,} bytes" if size else ""))
    print()
    moved = all(name in timings and int(timings[name][1] or 0) for name in ("embeddings", "kv"))
    if answer.route != DISAGGREGATED or not moved:
        raise NotDisaggregated("The answer did not come by way of all three engines.")
