"""This program counts the pixels of images by their headers: `python3 -m epd_router.media.pillow_worker`.

Opening an image decodes no pixels, but a header that is made for it can take Pillow minutes, gigabytes or a crash. So
this runs apart from the router, with limits on each job. A job is a line of JSON and then the bytes of a data URL, and
its result is a line of JSON. The process ends when its input does.
"""

import io
import re
import resource
import signal
import string
import sys
import warnings
from typing import IO

import msgspec
import pybase64
from PIL import Image

from epd_router.media.pixels import Job, Result

# ALLOWED_IMAGE_FORMATS in vLLM, in its order, which decides for a file that is valid in two formats.
IMAGE_FORMATS = (
    *("AVIF", "BLP", "BMP", "CUR", "DCX", "DDS", "DIB", "FITS", "FLI", "FTEX", "GBR", "GIF", "ICO", "IM", "IMT"),
    *("IPTC", "JPEG", "JPEG2000", "MCIDAS", "MSP", "PCD", "PCX", "PIXAR", "PNG", "PPM", "PSD", "QOI", "SGI"),
    *("SPIDER", "SUN", "TGA", "TIFF", "WEBP", "XBM", "XPM", "XVTHUMB"),
)
# Engines read these as videos too. Formats with a short signature or none could match a real video by chance.
_VIDEO_FORMATS = ("GIF", "JPEG", "PNG", "WEBP")
# These wrap another image, which can be larger than their header says.
_WRAPPERS = ("BLP", "IPTC")
# WebP and ICO, whose pixels Pillow allocates as it opens them.
_ALLOCATED_ON_OPEN = (b"RIFF", b"\0\0\1\0")
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/".encode()))
_OWN_MEMORY = 96 << 20
_CPU_SECONDS = 2
_STUCK_SECONDS = 60


class _Stop(BaseException):
    """This ends a job with a result. Pillow would swallow an Exception."""

    def __init__(self, result: Result) -> None:
        self.result = result


def _measure(job: Job, source: IO[bytes]) -> Result:
    """Read the URL as vLLM does, but skip what is not base64, so that no engine can find more in it."""
    url = source.read(job.size)
    resource.setrlimit(resource.RLIMIT_DATA, _memory_limits(_OWN_MEMORY + 2 * job.size))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    if b"\\" in url:
        url = url.replace(b"\\/", b"/")
    if b"\\" in url:
        url = url.decode("unicode_escape", "ignore").encode("ascii", "ignore")
    url = url.partition(b",")[2]
    if job.kind == "frames":
        return Result("measured", _largest_frame(url, job.most))
    content = _decode(url)
    del url
    formats = _VIDEO_FORMATS if job.kind == "video" else IMAGE_FORMATS
    return Result("measured", _count(io.BytesIO(content), formats, job.most))


def _largest_frame(frames: bytes, most: int) -> int:
    """Look at every frame, as the request or the engine's flags may ask for all of them."""
    largest = 0
    for frame in re.finditer(b"[^,]+", frames):
        if not (pixels := _count(io.BytesIO(_decode(frame[0])), IMAGE_FORMATS, most)):
            break  # as an engine does
        largest = max(largest, pixels)
    return largest


def _decode(text: bytes) -> bytes:
    digits = text.translate(None, _NOT_BASE64)
    digits += (b"", b"A==", b"==", b"=")[len(digits) % 4]
    return pybase64.b64decode(digits, validate=True)


def _count(file: IO[bytes], formats: tuple[str, ...], most: int) -> int:
    """Return the pixels of the first frame, which is all that an engine reads of an image, or 0 if it is no image."""
    # Before it allocates, Pillow raises an error with the number of pixels if they are over twice this.
    Image.MAX_IMAGE_PIXELS = 0 if file.read(4) in _ALLOCATED_ON_OPEN else (most + 1) // 2
    try:
        image = Image.open(file, formats=formats)
    except Image.DecompressionBombError as error:
        return int(re.findall(r"\d+", str(error))[0])
    except MemoryError:
        raise
    except Exception:  # noqa: BLE001 (the engine meets the same error, and words it)
        return 0
    if image.format in _WRAPPERS:
        raise _Stop(Result("wrapped"))
    return image.width * image.height


def _memory_limits(size: int | None) -> tuple[int, int]:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    return hard if size is None or 0 <= hard < size else size, hard


def _out_of_time(*_: object) -> None:
    raise _Stop(Result("unfinished"))


def _run(job: Job, source: IO[bytes]) -> Result:
    signal.alarm(_STUCK_SECONDS)  # ends the process, even inside a C library
    try:
        try:
            return _measure(job, source)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _Stop as stop:
        return stop.result
    except MemoryError:
        return Result("unfinished")
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_DATA, _memory_limits(None))


def main() -> None:
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _out_of_time)
    Image.init()
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    sink.write(b"ready\n")
    sink.flush()
    for line in source:
        sink.write(msgspec.json.encode(_run(msgspec.json.decode(line, type=Job), source)) + b"\n")
        sink.flush()


if __name__ == "__main__":
    main()
