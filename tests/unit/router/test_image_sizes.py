"""The router's own reading of image sizes, against Pillow's."""

import base64
import io
import json
import random
import struct
import warnings
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from epd_router.media.image_sizes import scan
from epd_router.media.pillow_worker import IMAGE_FORMATS


def saved(kind, size=(5, 3), mode="RGB", **options):
    file = io.BytesIO()
    Image.frombytes(mode, size, random.Random(0).randbytes(4 * size[0] * size[1])).save(file, kind, **options)
    return file.getvalue()


def scanned(content):
    text = json.dumps("data:image/png;base64," + base64.b64encode(content).decode()).encode()
    return scan(lambda size: text[:size])


def opened(content):
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        # Pillow would allocate the canvas of a damaged WebP file.
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 1 << 22)
        try:
            image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        except Image.DecompressionBombError:
            return 1 << 23
        except Exception:  # noqa: BLE001 (an engine decodes nothing then)
            return 0
    return image.width * image.height


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def ihdr(side, depth=8):
    return chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, depth, 0, 0, 0, 0))


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def sof(side, marker=0xC0):
    return segment(marker, struct.pack(">BHHB3B", 8, side, side, 1, 1, 0x11, 0))


def gif_frame(side, left=0):
    return b"," + struct.pack("<4HB", left, 0, side, side, 0) + b"\2\0"


def riff(*chunks):
    return b"RIFF" + struct.pack("<I", 4 + sum(map(len, chunks))) + b"WEBP" + b"".join(chunks)


def vp8x(side, flags=0):
    return b"VP8X" + struct.pack("<II", 10, flags) + (side - 1).to_bytes(3, "little") * 2


PNG, JPEG, GIF = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"GIF89a\2\0\2\0\0\0\0"
IDAT, SOS = chunk(b"IDAT", b""), segment(0xDA, bytes(6))
MORE = {"save_all": True, "append_images": [Image.new("RGB", (5, 3), "red")]}
ORDINARY = [
    *(saved("PNG", mode=mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    *(saved(kind, **MORE) for kind in ("PNG", "GIF", "WEBP", "MPO")),
    *(saved(kind, icc_profile=bytes(300), exif=b"Exif\0\0" + bytes(20)) for kind in ("PNG", "JPEG", "WEBP")),
    *(saved("JPEG", mode=mode, progressive=mode == "L") for mode in ("L", "RGB", "CMYK")),
    saved("GIF", loop=0, duration=10, comment=b"x" * 300),
    saved("WEBP"),
    saved("WEBP", lossless=True),
]
WEBP_FRAMES = [saved("WEBP", (side, side), lossless=lossless)[12:] for side in (2, 40) for lossless in (False, True)]
PIECES = {
    PNG: [ihdr(2), ihdr(40), ihdr(2, depth=3), IDAT, chunk(b"tEXt", b"a\0b"), chunk(b"IEND", b""), b"\0"],
    JPEG: [
        *(sof(2), sof(40), sof(50, 0xC9), sof(60, 0xDE), SOS, segment(0xE1, sof(1) + SOS)),
        *(b"\xff", b"\xff\0", b"\xff\xd0", b"\xff\xf0\0\x0f", b"\xff\xfe\0\0", b"\0"),
    ],
    GIF: [
        *(gif_frame(1), gif_frame(40), gif_frame(2, left=90), b"!\xf9\4\0\0\0\0\0", b"!\xf9\0", b"!\xfe\0"),
        *(b"!\xff\x0bNETSCAPE2.0\0", b"\0", b";", bytes(33)),
    ],
    b"RIFF": [*WEBP_FRAMES, vp8x(2), vp8x(40), vp8x(2, flags=2)],
}
# The first number starts with the bytes of 128, the length of the JPEG segment that holds these.
SPIDER = struct.pack("<22f", 902, 0, 0, 1, *[0] * 6, 900, 1, *[0] * 8, 4, 4)
MISLEADING = {
    "a second IHDR": PNG + ihdr(2) + ihdr(40) + IDAT,
    "an IHDR after pixels of no known depth": PNG + ihdr(2, depth=3) + IDAT + ihdr(40) + IDAT,
    "a second SOF": JPEG + sof(2) + sof(40) + SOS,
    "a marker that has no length": JPEG + sof(2) + b"\xff\xf0\0\x0f" + sof(40) + SOS,
    "a frame beyond the screen": GIF + gif_frame(2, left=90),
    "an empty extension": GIF + b"!\xf9\0" + gif_frame(1) + bytes(34) + gif_frame(40),
    "an empty loop count": GIF + b"!\xff\x0bNETSCAPE2.0\0" + gif_frame(1) + bytes(34) + gif_frame(40),
    "also IM": riff(WEBP_FRAMES[1][:13].replace(b"\n", b"x") + b":\nImage size (x*y): 90*90\n\x1a"),
    "also PCD": PNG + ihdr(2) + chunk(b"prVt", bytes(2007) + b"PCD_" + bytes(2000)) + IDAT,
    "also SPIDER": JPEG + b"\xff\xe1" + SPIDER.ljust(128, b"\0") + sof(2) + segment(0xDB, b"\0") + SOS,
}


@st.composite
def files(draw):
    start = draw(st.sampled_from(list(PIECES)))
    pieces = draw(st.lists(st.sampled_from(PIECES[start]), min_size=1, max_size=6))
    built = riff(*pieces) if start == b"RIFF" else start + b"".join(pieces)
    content = bytearray(draw(st.just(built) | st.sampled_from([*ORDINARY, *MISLEADING.values()])))
    for place, size, damage in draw(st.lists(DAMAGE, max_size=2)):
        place %= len(content) + 1
        content[place : place + size] = damage
    return bytes(content)


DAMAGE = st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=2))


@pytest.mark.parametrize("content", ORDINARY, ids=len)
def test_an_ordinary_image_has_its_size(content):
    assert scanned(content) == opened(content) == 5 * 3


@pytest.mark.parametrize("name", MISLEADING)
def test_a_small_size_does_not_hide_the_one_that_pillow_takes(name):
    assert opened(MISLEADING[name]) > 2 * 2
    assert scanned(MISLEADING[name]) in (None, opened(MISLEADING[name]))


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(files())
def test_a_size_is_never_smaller_than_pillows(content):
    assert (pixels := scanned(content)) is None or pixels >= opened(content)
