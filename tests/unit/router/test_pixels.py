"""Images that are small to send and large to decode."""

import asyncio
import base64
import functools
import io
import json
import random
import struct
import zlib

import psutil
import pytest
from aiohttp import web
from PIL import Image

from rig.router_process import MIB, router_process
from rig.wait import eventually

LOOPBACK = {"allow_public": False, "allowed_hosts": ["127.0.0.1"]}
SMALL_LIMITS = {"max_image_pixels": 64 * 64, "max_request_pixels": 3 * 64 * 64}
CHAT = "/v1/chat/completions"


def saved(kind, size, mode="RGB", **options):
    file = io.BytesIO()
    Image.new(mode, size).save(file, kind, **options)
    return file.getvalue()


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


@functools.cache
def png(width, height, before_pixels=b""):
    """A whole black PNG, made without the memory that Pillow would need."""
    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + before_pixels + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def jpeg_after(segments, size=(65, 64)):
    return b"\xff\xd8" + segments + saved("JPEG", size)[2:]


def comments(count):
    return (b"\xff\xfe\xff\xff" + bytes(0xFFFD)) * count


def data_url(*contents, kind="image/png"):
    return f"data:{kind};base64," + ",".join(base64.b64encode(content).decode() for content in contents)


def frames(*contents):
    return {"video_url": data_url(*contents, kind="video/jpeg")}


def assert_refused(stack, answer, pixels, field="maxImagePixels"):
    assert answer.status == 400
    assert f" {pixels} pixels" in answer.error
    assert answer.error.endswith(f"(router.limits.{field})")
    assert not any(engine.calls for engine in stack.engines)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "AVIF", "TIFF", "BMP", "JPEG2000", "ICO", "TGA"])
async def test_an_image_may_have_the_limit_and_no_more(start, kind):
    stack = await start(limits=SMALL_LIMITS)
    over, at = (saved(kind, size, sizes=[size]) for size in ((65, 64), (64, 64)))
    assert_refused(stack, await stack.ask(stack.image(over)), 65 * 64)
    assert (await stack.ask(stack.image(at))).status == 200


@pytest.mark.parametrize("path", [CHAT, "/tokenize", "/v1/responses"])
@pytest.mark.parametrize("downloaded", [False, True])
async def test_every_route_refuses_a_huge_image(start, serve, path, downloaded):
    async def host(request):
        return web.Response(body=png(13000, 13000))

    stack = await start(media=LOOPBACK)
    url = f"http://{await serve(host)}/" if downloaded else data_url(png(13000, 13000))
    messages = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    body = {"model": "qwen", "input" if path == "/v1/responses" else "messages": messages}
    assert_refused(stack, await stack.request("POST", path, json=body), 169_000_000)


async def test_by_default_a_request_may_have_five_photos_of_50_megapixels(stack):
    photo = stack.image(png(8192, 6144))
    assert_refused(stack, await stack.ask(*[photo] * 6), 6 * 8192 * 6144, "maxRequestPixels")
    assert (await stack.ask(*[photo] * 5)).status == 200


HIDDEN = {
    "behind metadata": lambda: jpeg_after(comments(3)),
    "behind megabytes": lambda: jpeg_after(comments(100)),
    "behind a smaller size": lambda: jpeg_after(b"\xff\xc0\0\x0b\x08\0\1\0\1\1\1\x11\0" + b"\xff\0" * 40_000),
    "before a long chunk": lambda: png(65, 64, chunk(b"prVt", bytes(5 * MIB))),
    "at the end": lambda: saved("TIFF", (65, 64), compression="tiff_lzw", description="x" * 100_000),
    "in an icon that says 16 x 16": lambda: (
        struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png(65, 64)), 22) + png(65, 64)
    ),
}


@pytest.mark.parametrize("where", HIDDEN)
async def test_a_size_is_found_wherever_it_is(start, where):
    stack = await start(limits=SMALL_LIMITS)
    assert_refused(stack, await stack.ask(stack.image(HIDDEN[where]())), 65 * 64)


@pytest.mark.parametrize(
    "write",
    [
        lambda text: text.replace("/", "\\/"),
        lambda text: "".join(f"\\u{ord(sign):04x}" for sign in text),
        lambda text: "\\r\\n".join(text[start : start + 75] for start in range(0, len(text), 75)),
        lambda text: " " * 100_000 + text.rstrip("="),
    ],
    ids=["escaped slashes", "all escaped", "lines", "spaces and no padding"],
)
@pytest.mark.parametrize("segments", [0, 1])
async def test_a_size_is_found_however_the_base64_is_written(start, write, segments):
    stack = await start(limits=SMALL_LIMITS)
    text = write(base64.b64encode(jpeg_after(comments(segments))).decode())
    body = json.dumps(stack.chat(stack.image("data:image/jpeg;base64,HERE"))).replace("HERE", text)
    assert_refused(stack, await stack.request("POST", CHAT, data=body), 65 * 64)


@pytest.mark.parametrize("slash", ["/", "\\/", "\\u002f"])
async def test_a_list_is_measured_by_its_largest_frame(start, slash):
    async def ask(*parts):
        body = json.dumps(stack.chat(*parts)).replace("video/jpeg", f"video{slash}jpeg")
        return await stack.request("POST", CHAT, data=body)

    stack, frame = await start(limits=SMALL_LIMITS), jpeg_after(comments(1), (64, 64))
    assert_refused(stack, await ask(frames(frame, png(65, 64))), 65 * 64)
    assert_refused(stack, await ask(frames(frame, saved("TIFF", (65, 64)), frame)), 65 * 64)
    assert_refused(stack, await ask(*[frames(frame, frame)] * 4), 4 * 64 * 64, "maxRequestPixels")
    assert (await ask(frames(*[frame] * 9))).status == 200


@pytest.mark.parametrize(("count", "size"), [(150, (1920, 1080)), (300, (1280, 720))])
async def test_a_long_list_of_frames_is_served(stack, count, size):
    """vLLM loads `num_frames` of them, and charges those to its own budget."""
    assert (await stack.ask(frames(*[saved("JPEG", size)] * count))).status == 200


async def test_an_escaped_comma_hides_no_frame(start):
    stack = await start(limits=SMALL_LIMITS)
    url = frames(jpeg_after(comments(1), (64, 64)), png(65, 64))["video_url"]
    body = json.dumps(stack.chat({"video_url": "COMMA".join(url.rsplit(",", 1))})).replace("COMMA", "\\u002C")
    assert_refused(stack, await stack.request("POST", CHAT, data=body), 65 * 64)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
@pytest.mark.parametrize("key", ["image_url", "video_url"])
async def test_an_animation_is_measured_by_its_canvas(start, kind, key):
    def animation(size):
        rest = [Image.new("RGB", size, (index * 40, 0, 0)) for index in range(1, 6)]
        return {key: data_url(saved(kind, size, save_all=True, append_images=rest, disposal=2))}

    stack = await start(limits=SMALL_LIMITS)
    assert_refused(stack, await stack.ask(animation((65, 64))), 65 * 64)
    assert (await stack.ask(animation((64, 64)))).status == 200


@pytest.mark.parametrize("content", [b"", b"no image", bytes(5 * MIB), png(9, 9)[:20]], ids=len)
@pytest.mark.parametrize("key", ["image_url", "video_url", "audio_url"])
async def test_bytes_that_are_no_image_are_left_to_the_engine(stack, content, key):
    assert (await stack.ask({key: data_url(content)})).status == 200
    assert stack.encoder.parts[0][key]["url"] == data_url(content)


async def test_an_image_as_large_as_a_body_may_be_is_measured_to_its_end(start):
    stack = await start(limits=SMALL_LIMITS)
    assert_refused(stack, await stack.ask(stack.image(jpeg_after(comments(760) + b"\xff\0"))), 65 * 64)


async def test_a_format_that_wraps_another_image_is_refused(stack):
    answer = await stack.ask(stack.image(saved("BLP", (8, 8), "P")))
    assert (answer.status, stack.encoder.calls) == (400, [])
    assert "BLP" in answer.error


def tiff_of_many_strips(count):
    tags = [(256, 3, 1, 1), (257, 3, 1, 1), (262, 3, 1, 1), (273, 3, count, 62)]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    return b"II*\0\x08\0\0\0" + directory + b"\xff" * 2 * count


async def test_huge_images_and_costly_headers_hold_up_no_other_client(stack):
    webp = bytearray(saved("WEBP", (8, 8), lossless=True))
    webp[21:25] = struct.pack("<I", 12999 | 12999 << 14)
    gif = saved("GIF", (8, 8), disposal=2).replace(struct.pack("<HH", 8, 8), struct.pack("<HH", 13000, 13000))
    costly = [jpeg_after(b"\xff\0" * 8 * MIB), tiff_of_many_strips(8 * MIB)]
    async with router_process(stack, cap=384 * MIB) as router:
        for answer in await asyncio.gather(
            *(stack.ask(stack.image(one)) for one in [png(13000, 13000), webp, gif] * 8)
        ):
            assert_refused(stack, answer, 169_000_000)
        slow = [asyncio.create_task(stack.ask(stack.image(content))) for content in costly]
        children = psutil.Process(router.process.pid).children
        await eventually(children, "a costly header to be read")

        assert (await stack.ask(stack.image(png(64, 64)))).status == 200

        assert not all(task.done() for task in slow)
        for answer in await asyncio.gather(*slow):
            assert (answer.status, "too much time or memory" in answer.error) == (400, True)
        assert len(stack.encoder.calls) == 1

        for child in (first := children()):
            child.kill()
        await eventually(lambda: all(child.status() == "zombie" for child in first), "the reader to die")
        assert "BLP" in (await stack.ask(stack.image(saved("BLP", (8, 8), "P")))).error
        (last,) = set(children()) - set(first)
    await eventually(lambda: not last.is_running() or last.status() == "zombie", "the reader to end with the router")


@pytest.mark.parametrize("escapes", [{}, {"/": "\\/"}, {"+": "\\u002B"}], ids=["plain", "slashes", "pluses"])
async def test_ordinary_media_are_served_while_other_requests_wait_for_the_reader(stack, escapes):
    noise = random.Random(0).randbytes(600_000)
    photo = saved("JPEG", (640, 480), exif=b"Exif\0\0" + bytes(60_000), icc_profile=noise)
    ordinary = [
        *(stack.image(saved(kind, (64, 64), icc_profile=noise)) for kind in ("PNG", "GIF", "WEBP")),
        stack.image(photo),
        stack.image(png(64, 64, chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(1_000_000))) * 25)),
        frames(photo, saved("JPEG", (640, 480)), photo),
        {"video_url": data_url(b"\0\0\0\x18ftypmp42" + noise, kind="video/mp4")},
    ]
    body = json.dumps(stack.chat(*ordinary)).translate(str.maketrans(escapes))
    async with router_process(stack) as router:
        assert (await stack.ask(stack.image(saved("TIFF", (8, 8))))).status == 200
        (reader,) = psutil.Process(router.process.pid).children()
        reader.suspend()
        try:
            waiting = [asyncio.create_task(stack.ask(stack.image(saved("TIFF", (9, side))))) for side in range(1, 9)]
            assert (await asyncio.wait_for(stack.request("POST", CHAT, data=body), 20)).status == 200
            assert not any(task.done() for task in waiting)
        finally:
            reader.resume()
        assert {answer.status for answer in await asyncio.gather(*waiting)} == {200}


@pytest.mark.parametrize("key", ["video_url", "audio_url"])
async def test_an_encoder_decodes_two_of_a_requests_files_at_a_time(stack, key):
    stack.encoder.pause()
    stack.encoder.pause()
    files = asyncio.create_task(stack.ask(*({key: data_url(b"file %d" % index)} for index in range(6))))
    await eventually(lambda: len(stack.encoder.calls) >= 2, "the first calls")
    assert (await stack.ask(stack.image())).status == 200
    assert len(stack.encoder.calls) == 3
    stack.encoder.resume.set()
    assert ((await files).route, len(stack.encoder.calls)) == ("encode=remote,prefill=remote", 7)


async def test_a_list_of_frames_is_not_taken_for_the_same_bytes_as_a_file(start):
    stack, contents = await start(limits=SMALL_LIMITS), (jpeg_after(comments(1), (64, 64)), png(65, 64))
    assert (await stack.ask({"video_url": data_url(*contents, kind="video/mp4")})).status == 200
    body = json.dumps(stack.chat(frames(*contents))).replace("video/jpeg", "video\\u002fjpeg")
    assert "maxImagePixels" in (await stack.request("POST", CHAT, data=body)).error


async def test_an_escaped_comma_cannot_hide_data_from_the_id(stack):
    url = "data:video/jpeg;base64COMMAQUJDCOMMA;base64," + "QUJD" * 4096
    body = json.dumps(stack.chat({"video_url": url})).replace("COMMA", "\\u002c")
    assert ((await stack.request("POST", CHAT, data=body)).status, stack.encoder.calls) == (400, [])
