"""What `epd run` prints. Scripts read these lines, so docs/local.md lists them."""

import sys
from contextlib import suppress
from typing import TextIO


def progress(message: str) -> None:
    _write(sys.stdout, f"epd: {message}")


def output(pod: str, line: str) -> None:
    _write(sys.stdout, f"{pod} | {line}")


def failure(message: str) -> None:
    _write(sys.stderr, f"epd: {message}")


def _write(stream: TextIO, line: str) -> None:
    # A closed terminal or pipe must not get in the way of stopping the pods.
    with suppress(OSError):
        stream.buffer.write(line.encode(errors="surrogateescape") + b"\n")
        stream.buffer.flush()
