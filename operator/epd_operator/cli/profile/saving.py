"""Saves the trace files that a pod sends, and tells whether they show any work."""

import gzip
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import msgspec

from epd_connector.pod.profiler import traces

_LONGEST_LINE = 1 << 14
_CHUNK = 1 << 20
_OPERATOR = b'"cpu_op"'


class Refused(Exception):
    """The pod has said why it has no trace, or sent what is not one."""


class CutShort(Exception):
    pass


def save(stream: IO[bytes], folder: Path, on_start: Callable[[], None]) -> list[Path]:
    saved = []
    while (line := stream.readline(_LONGEST_LINE)).endswith(b"\n"):
        try:
            message = msgspec.json.decode(line, type=traces.Message)
        except msgspec.DecodeError:
            continue  # an image may print a banner whenever Python starts
        if isinstance(message, traces.Started):
            on_start()
        elif isinstance(message, traces.File):
            saved.append(_save_file(stream, folder, message))
        elif isinstance(message, traces.Failed):
            raise Refused(message.reason)
        else:
            return saved
    raise CutShort


def are_empty(paths: Sequence[Path]) -> bool:
    """The API server's own trace does not count. A format other than torch's gets the benefit of the doubt."""
    of_ranks = [path for path in paths if ".async_llm." not in path.name and not path.name.endswith("_out.txt")]
    return not any(not path.name.endswith(".pt.trace.json.gz") or _has_operators(path) for path in of_ranks)


def _save_file(stream: IO[bytes], folder: Path, file: traces.File) -> Path:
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
