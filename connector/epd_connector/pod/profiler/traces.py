"""This module sends trace files from a pod to `epd profile`: lines of JSON, and after each `File` its bytes."""

import shutil
from pathlib import Path
from typing import IO

import msgspec

NAME_START = "epd-"
"""Of every profile's name, and so of each file or folder that vLLM writes for one."""


class Started(msgspec.Struct, tag=True):
    """The engine has begun to record."""


class File(msgspec.Struct, tag=True):
    """The bytes of this file follow."""

    path: str
    size: int


class Done(msgspec.Struct, tag=True):
    """Every file has been sent."""


class Failed(msgspec.Struct, tag=True):
    """The profile has ended early, for this reason."""

    reason: str


Message = Started | File | Done | Failed


def tell(out: IO[bytes], message: Message) -> None:
    out.write(msgspec.json.encode(message) + b"\n")
    out.flush()


def send(folder: Path, name: str, out: IO[bytes]) -> None:
    """Send a profile's files. Ascend's profiler writes a folder for each rank, and the others write files."""
    for entry in sorted(folder.glob(f"{name}*")):
        for path in filter(Path.is_file, [entry, *sorted(entry.rglob("*"))]):
            tell(out, File(path.relative_to(folder).as_posix(), path.stat().st_size))
            with path.open("rb") as content:
                shutil.copyfileobj(content, out)
    tell(out, Done())


def remove(folder: Path) -> None:
    """Remove the traces of every profile, as nobody will come for those of earlier ones."""
    for entry in list(folder.glob(f"{NAME_START}*")):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
