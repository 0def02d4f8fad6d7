"""Refuses images that would take an engine too much memory to decode.

Two child processes read the headers (see `image_headers`). The quick one gets an image's first bytes, and then all of a
small image if that was too little. What it cannot finish in a moment goes to the slow one, so that a costly header
holds up no ordinary image.
"""

import asyncio
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import msgspec

from epd_router.errors import ApiError
from epd_router.media.parts import Modality
from epd_router.request_json import Piece, Strings
from epd_router.settings import Limits

_START_SIZE = 1 << 15
_SMALL_SIZE = 1 << 22
_REMEMBERED = 4096


class Job(msgspec.Struct, frozen=True):
    size: int
    """The bytes that follow: a data URL as a JSON string, or the start of one."""
    is_whole: bool
    is_video: bool
    most: int
    """An image with more pixels need not be opened."""
    seconds: float
    """Of CPU time."""


class Result(msgspec.Struct, frozen=True):
    outcome: Literal["measured", "unfinished", "wrapped"]
    largest: int = 0
    total: int = 0
    """The pixels of all frames. There are none if Pillow does not know the bytes."""


class _Reader:
    """A child process, which starts when it is needed and takes one job at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(1, "image-headers")
        self._process: subprocess.Popen[bytes] | None = None

    async def read(self, pieces: Sequence[Piece], is_whole: bool, is_video: bool, most: int) -> Result:
        job = Job(sum(map(len, pieces)), is_whole, is_video, most, self._seconds)
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, job, pieces)

    def _ask(self, job: Job, pieces: Sequence[Piece]) -> Result:
        if self._process is None or self._process.poll() is not None:
            self._process = _start()
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines([msgspec.json.encode(job), b"\n", *pieces])
            process.stdin.flush()
            if line := process.stdout.readline():
                return msgspec.json.decode(line, type=Result)
        process.communicate()
        return Result("unfinished")


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "epd_router.media.image_headers"]
    # In a session of its own, it outlasts a signal to the router's group and serves the requests in flight.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout
    if not process.stdout.readline():
        raise RuntimeError(f"The process that reads image headers ended with status {process.wait()} as it started")
    return process


_QUICK, _SLOW = _Reader(seconds=0.05), _Reader(seconds=2)


class PixelCounter:
    """Counts one request's pixels. Engines themselves bound what audio and video files decode to."""

    def __init__(self, limits: Limits, strings: Strings, measured: OrderedDict[str, Result]) -> None:
        """`measured` holds the latest items of all requests by id, as each turn of a chat sends its images again."""
        self._limits, self._strings, self._measured = limits, strings, measured
        self._total = 0

    async def add(self, modality: Modality, item_id: str, data_url: str) -> None:
        """Count an item once more, as an engine decodes it for each part that shows it."""
        if modality == "audio":
            return
        result = self._measured.pop(item_id, None) or await self._measure(modality == "video", data_url)
        if result.outcome == "measured":
            self._measured[item_id] = result
            if len(self._measured) > _REMEMBERED:
                self._measured.popitem(last=False)
        what = "A video frame" if modality == "video" else "An image"
        if result.outcome == "unfinished":
            raise _refused(f"{what} takes too much time or memory to measure; send less metadata or fewer frames")
        if result.outcome == "wrapped":
            raise _refused(f"{what} in the BLP or IPTC format does not state its size; send PNG, JPEG or WebP")
        if result.largest > (most := self._limits.max_image_pixels):
            raise _refused(f"{what} has {result.largest} pixels; the most is {most} (router.limits.maxImagePixels)")
        self._total += result.total
        if self._total > (most := self._limits.max_request_pixels):
            raise _refused(
                f"The request's images and frames have {self._total} pixels or more; "
                f"the most is {most} (router.limits.maxRequestPixels)"
            )

    async def _measure(self, is_video: bool, data_url: str) -> Result:
        whole, most = self._strings.pieces(data_url), self._limits.max_image_pixels
        size, result = sum(map(len, whole)), Result("unfinished")
        if size > _START_SIZE:
            result = await _QUICK.read([self._strings.start_of(data_url, _START_SIZE)], False, is_video, most)
        if result.outcome == "unfinished" and size <= _SMALL_SIZE:
            result = await _QUICK.read(whole, True, is_video, most)
        if result.outcome == "unfinished":
            result = await _SLOW.read(whole, True, is_video, most)
        return result


def _refused(message: str) -> ApiError:
    return ApiError.of(400, message, "messages")
