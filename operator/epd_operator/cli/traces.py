"""This module saves the trace files that a pod sends to `epd profile`, and tells whether they show any work."""

import gzip
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from epd_connector.pod import profiler

_LONGEST_LINE = 1 << 14
_CHUNK = 1 << 20
_OPERATOR = b'"cpu_op"'


class Refused(Exception):
    """This is raised when the pod has said why it has no trace, or has sent something else."""


class CutShort(Exception):
    """This is raised when the stream ends before the trace does."""


def save(stream: IO[bytes], folder: Path, on_start: Callable[[], None]) -> list[Path]:
    """Save the stream's files in `folder`, and return their paths."""
    saved = []
    while (line := stream.readline(_LONGEST_LINE)).endswith(b"\n"):
        try:
            message = msgspec.json.decode(line, type=profiler.Message)
        except msgspec.DecodeError:
            continue  # an image may print a banner whenever Python starts
        if isinstance(message, profiler.Started):
            on_start()
        elif isinstance(message, profiler.File):
            saved.append(_save_file(stream, folder, message))
        elif isinstance(message, profiler.Failed):
            raise Refused(message.reason)
        else:
            return saved
    raise CutShort


def are_empty(paths: Sequence[Path]) -> bool:
    """Say whether no rank ran an operator. A trace in another format than torch's counts as showing work."""
    of_ranks = [path for path in paths if ".async_llm." not in path.name and not path.name.endswith("_out.txt")]
    return not any(not path.name.endswith(".pt.trace.json.gz") or _has_operators(path) for path in of_ranks)


def _save_file(stream: IO[bytes], folder: Path, file: profiler.File) -> Path:
    path = folder / file.path
    if "\0" in file.path or folder.resolve() not in path.resolve().parents:
        raise Refused(f"it sent a file that would lie outside {folder}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as out:
        while (left := file.size - out.tell()) > 0:
            if not out.write(stream.read(min(left, _CHUNK))):
                raise CutShort
    return path


def _has_operators(path: Path) -> bool:
    tail = b""
    try:
        with gzip.open(path) as trace:
            for chunk in iter(partial(trace.read, _CHUNK), b""):
                if _OPERATOR in tail + chunk:
                    return True
                tail = chunk[-len(_OPERATOR) :]
    except (EOFError, gzip.BadGzipFile):
        raise Refused("vLLM did not finish writing the trace; see the pod's log") from None
    return False
