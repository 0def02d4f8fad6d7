"""This refuses images that would take an engine too much memory to decode.

The router itself reads the size of an ordinary PNG, JPEG, GIF or WebP image (see `image_sizes`), so these wait for no
other request. Other formats and unusual files queue for one child process, which asks Pillow (see `pillow_worker`).
"""

import asyncio
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec

from epd_connector.contracts.router_config import Limits
from epd_router.api.parts import Modality
from epd_router.api.request_json import Piece, start_of
from epd_router.errors import ApiError
from epd_router.media.image_sizes import scan

_FRAME_START = re.compile(rb",|\\u002[cC]")
_SEARCHED_AT_ONCE = 1 << 18
_MOST_SCANNED_FRAMES = 4096

Kind = Literal["image", "video", "frames"]


class Job(msgspec.Struct, frozen=True):
    """A job asks the Pillow worker for the size of one item."""

    size: int
    """So many bytes follow: a data URL as a JSON string."""
    kind: Kind
    most: int
    """An image with more pixels need not be opened."""


class Result(msgspec.Struct, frozen=True):
    """A result is the Pillow worker's reply to a job."""

    outcome: Literal["measured", "unfinished", "wrapped"]
    pixels: int = 0
    """These are the largest frame's. There are none if Pillow does not know the bytes."""


class _PillowWorker:
    """This runs the child process, which starts when it is needed and takes one job at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "image-headers")
        self._process: subprocess.Popen[bytes] | None = None

    async def read(self, pieces: Sequence[Piece], kind: Kind, most: int) -> Result:
        job = Job(sum(map(len, pieces)), kind, most)
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, job, pieces)

    def _run(self, job: Job, pieces: Sequence[Piece]) -> Result:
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
    command = [sys.executable, "-m", "epd_router.media.pillow_worker"]
    # In a session of its own, it outlasts a signal to the router's group and serves the requests in flight.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout
    if not process.stdout.readline():
        raise RuntimeError(f"The process that reads image headers ended with status {process.wait()} as it started")
    return process


_WORKER = _PillowWorker()


class PixelCounter:
    """This counts one request's pixels.

    A video counts as one frame. An engine chooses how many it loads, of a list as of a file, and charges them to its
    own budget (VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES).
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._total = 0

    async def add(self, modality: Modality, is_frame_list: bool, data_url: Sequence[Piece]) -> int:
        """Return an item's pixels, and count them once more, as an engine decodes it for each part that shows it."""
        if modality == "audio":
            return 0
        kind: Kind = "frames" if modality == "video" and is_frame_list else modality
        what = "A video frame" if modality == "video" else "An image"
        if kind == "frames":
            pixels = await _scan_frames(data_url)
        else:
            pixels = scan(partial(start_of, data_url), is_video_file=kind == "video")
        if pixels is None:
            result = await _WORKER.read(data_url, kind, self._limits.max_image_pixels)
            if result.outcome == "unfinished":
                raise _refused(f"{what} takes too much time or memory to measure; send less metadata or fewer frames")
            if result.outcome == "wrapped":
                raise _refused(f"{what} in the BLP or IPTC format does not state its size; send PNG, JPEG or WebP")
            pixels = result.pixels
        if pixels > (most := self._limits.max_image_pixels):
            raise _refused(f"{what} has {pixels} pixels; the most is {most} (router.limits.maxImagePixels)")
        self._total += pixels
        if self._total > (most := self._limits.max_request_pixels):
            raise _refused(
                f"The request's images have {self._total} pixels or more; "
                f"the most is {most} (router.limits.maxRequestPixels)"
            )
        return pixels


async def _scan_frames(pieces: Sequence[Piece]) -> int | None:
    """Return the pixels of a list's largest frame, or None if only Pillow can tell."""
    sizes = list[int]()
    for piece in pieces:
        for start in range(0, len(piece), _SEARCHED_AT_ONCE):
            # The slices overlap, as an escape may lie across their border.
            for comma in _FRAME_START.finditer(piece, start, start + _SEARCHED_AT_ONCE + 5):
                if comma[0] != b"," or len(sizes) == _MOST_SCANNED_FRAMES:
                    return None
                if (pixels := scan(partial(start_of, [memoryview(piece)[comma.start() :]]))) is None:
                    return None
                sizes.append(pixels)
                await asyncio.sleep(0)
            await asyncio.sleep(0)
    return max(sizes)


def _refused(message: str) -> ApiError:
    return ApiError.of(400, message, "messages")
