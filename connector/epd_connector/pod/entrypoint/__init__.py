"""This package is an engine container's first process, which outlives vLLM and all that it started."""

import sys


def say(message: str) -> None:
    print(f"epd: {message}", file=sys.stderr, flush=True)
