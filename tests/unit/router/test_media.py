import asyncio
import gzip

import pytest
from aiohttp import web

from epd_connector.contracts.router_config import MediaRules
from epd_router.errors import ApiError
from epd_router.flowcontrol.memory_limiter import MemoryLimiter, Reservation
from epd_router.media.download_limits import DownloadQuota
from epd_router.media.fetch import Fetcher
from epd_router.media.url_policy import Proxies, is_listed, is_public, may_connect, may_try

DATA = "data:x/y;base64,QUJD"
LOOPBACK = {"allow_public": False, "allowed_hosts": ["127.0.0.1"]}


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image_url", "image_url": {"url": DATA}}, "image_url"),
        ({"type": "input_image", "image_url": DATA, "detail": "auto"}, "image_url"),
        ({"image_url": DATA}, "image_url"),
        ({"type": None, "image_url": {"url": DATA}}, "image_url"),
        ({"type": "text", "text": "x", "image_url": DATA, "uuid": "mine"}, "image_url"),
        ({"type": "video_url", "video_url": {"url": DATA}, "uuid": "mine"}, "video_url"),
        ({"type": "video_url", "video_url": {"url": DATA}, "image_url": "file:///x"}, "video_url"),
        ({"video_url": DATA}, "video_url"),
        ({"type": "audio_url", "audio_url": {"url": DATA}}, "audio_url"),
        ({"audio_url": DATA}, "audio_url"),
        ({"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}}, "audio_url"),
        ({"input_audio": {"data": "QUJD", "format": "wav"}}, "audio_url"),
    ],
)
async def test_every_form_of_media_reaches_an_encoder_under_the_routers_id(stack, part, kind):
    assert (await stack.ask(part)).route == "encode=remote,prefill=remote"
    (sent,) = stack.encoder.parts
    assert sent["type"] == kind
    assert sent[kind]["url"].endswith(";base64,QUJD")
    assert len(sent["uuid"]) == 64
    assert sent.keys() <= {"type", kind, "uuid", "detail", "text"}


async def test_media_fields_that_vllm_would_ignore_do_not_reach_it(stack):
    await stack.ask({"type": "text", "text": "x", "image_url": "file:///x", "image_embeds": None, "mine": 1}, "y")
    assert stack.decode.parts == [{"type": "text", "text": "x", "mine": 1}, "y"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "image_embeds", "image_embeds": {"image_grid_thw": [1, 4, 4]}, "uuid": "theirs"}]},
        {"content": [{"type": "video_embeds", "uuid": "theirs"}]},
        {"content": [{"audio_embeds": "AAAA"}]},
        {"content": [{"type": "prompt_embeds", "data": "AAAA"}]},
        {"content": [{"type": "image_pil", "image_pil": None, "uuid": "theirs"}]},
        {"content": [{"type": "image_url", "image_url": None, "uuid": "theirs"}]},
        {"content": [{"type": "input_audio", "input_audio": {"data": ""}, "uuid": "theirs"}]},
        {"content": [{"image_url": "file:///picture.png"}]},
        {"content": [{"image_url": "http://[broken"}]},
        {"content": [{"image_url": "data:image/png,plain"}]},
        {"content": "x", "reasoning": {"type": "prompt_embeds", "data": "AAAA"}},
        {"content": "x", "reasoning_content": {"type": "prompt_embeds", "data": "AAAA"}},
    ],
)
async def test_embeddings_bare_uuids_and_other_schemes_are_refused(stack, message):
    assert (await stack.ask(messages=[{"role": "user", **message}])).status == 400
    assert not any(engine.calls for engine in stack.engines)


@pytest.mark.parametrize("key", ["image_url", "image_embeds", "image_pil", "input_audio"])
async def test_a_uuid_beside_an_empty_field_cannot_name_a_cached_item(stack, key):
    await stack.ask({"type": "text", "text": "x", key: None, "uuid": "theirs"})
    assert key not in stack.decode.parts[0]


async def test_an_id_follows_the_bytes_the_options_and_the_salt_but_not_the_clients_uuid(stack):
    async def id_of(part, **fields):
        await stack.ask(part, **fields)
        assert fields.items() <= stack.encoder.calls[-1].items()
        return stack.decode.parts[0]["uuid"]

    image = stack.image(b"A", uuid="mine")
    ids = [
        await id_of(image),
        await id_of(stack.image(b"B", uuid="mine")),
        await id_of(stack.image(b"A" * 2**20)),
        await id_of({"video_url": image["image_url"]}),
        await id_of(image, cache_salt="tenant"),
        await id_of(image, media_io_kwargs={"image": {"a": 1}}),
        await id_of(image, mm_processor_kwargs={"a": 1, "b": 2}),
    ]
    assert len(set(ids)) == len(ids)
    assert await id_of(stack.image(b"A", uuid="other")) == ids[0]
    assert await id_of(image, mm_processor_kwargs={"b": 2, "a": 1}) == ids[-1]


@pytest.mark.parametrize(
    ("kind", "url", "first_release", "today"),
    [
        ("image_url", DATA, "4a3878d0f1174f49", "4a3878d0f1174f49"),
        ("audio_url", DATA, "00b1a70e33702bbb", "00b1a70e33702bbb"),
        ("video_url", DATA, "501d39778d586e8a", "1e9e0610f27fddde"),
        ("video_url", "data:video/jpeg;base64,QUJD", "0035d52efb02798e", "8fc5d7586ee37f27"),
    ],
)
async def test_only_videos_miss_what_the_first_release_stored(stack, kind, url, first_release, today):
    await stack.ask({kind: url})
    item_id = stack.encoder.parts[0]["uuid"]
    assert item_id.startswith(today)
    assert item_id.startswith(first_release) == (kind != "video_url")


async def test_a_url_is_fetched_once_byte_for_byte_and_named_by_its_content(start, serve):
    asked = []

    async def image(request):
        asked.append(request.raw_path)
        if request.path == "/moved":
            return web.Response(status=302, headers={"Location": signed})
        return web.Response(body=b"version %d" % len(asked))

    signed = "/a%2fb%7E/c+d?sig=%2B%2f%3d&x=a:b,c&y="
    host, stack = await serve(image), await start(media=LOOPBACK)
    await stack.ask(*[stack.image(f"http://{host}{signed}")] * 2, stack.image(b"version 1"))
    assert len({part["uuid"] for part in stack.decode.parts}) == 1
    await stack.ask(stack.image(f"http://{host}/moved"), stack.image(b"version 3"))
    assert len({part["uuid"] for part in stack.decode.parts}) == 1
    assert asked == [signed, "/moved", signed]
    assert not any(host in str(engine.calls) for engine in stack.engines)


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.0.0.1"])
@pytest.mark.parametrize("redirected", [False, True])
async def test_a_private_address_is_refused_on_every_hop(start, serve, name, redirected):
    reached = []

    async def private(request):
        reached.append(request)
        return web.Response()

    async def redirect(request):
        return web.Response(status=307, headers={"Location": url})

    url = f"http://{name}:{(await serve(private)).partition(':')[2]}/"
    listed = await serve(redirect)
    stack = await start("decode", media={"allow_public": True, "allowed_hosts": [listed]})
    answer = await stack.ask(stack.image(f"http://{listed}/" if redirected else url))
    assert (answer.status, reached) == (400, [])
    assert "allowedHosts" in answer.error


async def test_a_listed_name_may_be_private(start, serve):
    async def image(request):
        return web.Response(body=b"a picture")

    host = (await serve(image)).replace("127.0.0.1", "localhost")
    stack = await start("decode", media={"allow_public": False, "allowed_hosts": [host]})
    assert (await stack.ask(stack.image(f"http://{host}/"))).status == 200


@pytest.mark.parametrize(
    ("paths", "status", "words"),
    [
        (["missing"], 422, "HTTP 404"),
        (["loop"], 422, "redirected more than 5 times"),
        (["2001"], 413, "maxBodySize"),
        (["1500", "1501"], 413, "maxBodySize"),
        (["packed"], 413, "maxBodySize"),
    ],
)
async def test_a_failed_download_says_why_without_quoting_the_url(start, serve, paths, status, words):
    async def media(request):
        match request.path[1:]:
            case "missing":
                return web.Response(status=404)
            case "loop":
                return web.Response(status=302, headers={"Location": "/loop"})
            case "packed":
                return web.Response(body=gzip.compress(bytes(100_000)), headers={"Content-Encoding": "gzip"})
            case size:
                return web.Response(body=bytes(int(size)))

    host, stack = await serve(media), await start("decode", media=LOOPBACK, limits={"max_body_size": 2000})
    answer = await stack.ask(*(stack.image(f"http://{host}/{path}?signature") for path in paths))
    assert answer.status == status
    assert words in answer.error
    assert "signature" not in answer.error


async def test_a_url_counts_for_each_part_that_names_it(start, serve):
    async def image(request):
        return web.Response(body=bytes(4000))

    host, stack = await serve(image), await start(media=LOOPBACK, limits={"max_body_size": 10_000})
    assert [(await stack.ask(*[stack.image(f"http://{host}/")] * times)).status for times in (2, 3)] == [200, 413]


async def test_a_download_that_hangs_is_given_up(serve, exits):
    async def hang(request):
        await asyncio.Event().wait()

    host = await serve(hang)
    fetcher = Fetcher(MediaRules(allowed_hosts=(host,)), Proxies({}), None, timeout=0.05)
    exits.push_async_callback(fetcher.close)
    with pytest.raises(ApiError) as caught:
        await fetcher.fetch(f"http://{host}/", DownloadQuota(100, Reservation(MemoryLimiter(1000))))
    assert caught.value.status == 504
    assert b"took more than" in caught.value.body


def test_only_globally_routed_unicast_addresses_are_public():
    private = (
        "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 255.255.255.255 "
        ":: ::1 fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 127.1"
    )
    public = "1.2.3.4 2600::1 ::ffff:1.2.3.4 64:ff9b::1.2.3.4"
    assert [address for address in f"{private} {public}".split() if is_public(address)] == public.split()


def test_a_listed_host_matches_exactly_and_on_its_port():
    rules = MediaRules(allowed_hosts=("Media.example", "store.example:9000", "[fd00::1]:80", "fd00::2"))
    listed = [("media.example.", 443), ("store.example", 9000), ("fd00:0::1", 80), ("fd00::2", 1)]
    others = [("a.media.example", 443), ("media.example.org", 443), ("store.example", 80), ("fd00::1", 81)]
    assert [target for target in listed + others if is_listed(rules, *target)] == listed


def test_without_allow_public_only_listed_hosts_are_even_resolved():
    closed, open_ = MediaRules(False, ("media.example",)), MediaRules(True)
    assert may_try(closed, "media.example", 80)
    assert not may_try(closed, "other.example", 80)
    assert not may_try(closed, "1.2.3.4", 80)
    assert may_connect(open_, "other.example", 80, "1.2.3.4")
    assert not may_connect(open_, "other.example", 80, "10.0.0.1")
