"""Downloads from hosts that fail or stay silent. Every server is on loopback, and no name reaches a name server."""

import asyncio
import base64
import socket
import threading

import aiohttp
import pytest
from aiohttp import web

from epd_router.media import fetch, url_policy
from rig.router_process import MIB, router_process
from rig.wait import eventually

LOOPBACK = {"allow_public": False, "allowed_hosts": ["127.0.0.1"]}
CONTENT = bytes(range(250)) * 4


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(fetch, "FETCH_RETRY_PAUSES", (0.01, 0.01))


@pytest.fixture
def flaky(serve):
    """Serve CONTENT after these faults, and return the URL and the requests that came."""

    async def flaky(*faults):
        asked = []

        async def handle(request):
            asked.append(request.path)
            if len(asked) > len(faults):
                return web.Response(body=CONTENT)
            if isinstance(fault := faults[len(asked) - 1], int):
                return web.Response(status=fault)
            if fault == "reset":
                request.transport.abort()
                return web.Response()
            response = web.StreamResponse(headers={"Content-Length": str(len(CONTENT))})
            await response.prepare(request)
            await response.write(CONTENT[:-1])
            await asyncio.sleep(0.02)  # a slow host, whose bytes are counted before it fails
            request.transport.close()
            return response

        return f"http://{await serve(handle)}/?signature", asked

    return flaky


@pytest.mark.parametrize("fault", [500, 502, 503, 504, 408, 429, "reset", "cut"])
async def test_a_passing_failure_is_retried_and_its_bytes_do_not_count(start, flaky, short_pauses, fault):
    url, asked = await flaky(fault, fault)
    stack = await start("decode", media=LOOPBACK, limits={"max_body_size": 1500, "max_total_size": 2500})
    assert (await stack.ask(stack.image(url))).status == 200
    assert base64.b64decode(stack.decode.parts[0]["image_url"]["url"].partition(",")[2]) == CONTENT
    assert len(asked) == 3


@pytest.mark.parametrize(
    ("fault", "status", "cause", "tries"),
    [(503, 502, "HTTP 503", 3), (429, 502, "HTTP 429", 3), ("cut", 502, "incomplete", 3), (403, 422, "HTTP 403", 1)],
)
async def test_only_the_urls_own_fault_is_a_4xx(start, flaky, short_pauses, fault, status, cause, tries):
    url, asked = await flaky(*[fault] * 9)
    stack = await start("decode", media=LOOPBACK)
    answer = await stack.ask(stack.image(url))
    assert (answer.status, len(asked), stack.decode.calls) == (status, tries, [])
    assert "127.0.0.1" in answer.error
    assert cause in answer.error
    assert "signature" not in answer.error


async def test_a_refused_connection_is_a_502(start, short_pauses):
    stack = await start("decode", media=LOOPBACK)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        answer = await stack.ask(stack.image(f"http://127.0.0.1:{closed.getsockname()[1]}/"))
    assert answer.status == 502
    assert "ECONNREFUSED) (tried 3 times" in answer.error


@pytest.mark.parametrize(("refusal", "status", "tries"), [(503, 502, 3), (403, 422, 1)])
async def test_a_proxys_refusal_counts_as_the_hosts(start, exits, short_pauses, refusal, status, tries):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % refusal)
        writer.close()

    proxy = await listening(exits, refuse)
    stack = await start("decode", media=LOOPBACK, variables={"HTTPS_PROXY": proxy})
    answer = await stack.ask(stack.image(f"https://{proxy}/"))
    assert (answer.status, len(asked)) == (status, tries)
    assert f"the proxy answered HTTP {refusal}" in answer.error


async def listening(exits, handle):
    server = await asyncio.start_server(handle, "127.0.0.1", 0, backlog=1024)
    exits.callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def crowd(exits, stack, requests):
    """Send each list of URLs as a request, from another address than the stack's own client."""
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, local_addr=("127.0.0.99", 0)))
    exits.push_async_callback(session.close)
    bodies = [stack.chat(*map(stack.image, urls)) for urls in requests]
    tasks = [asyncio.ensure_future(session.post(f"{stack.url}/v1/chat/completions", json=body)) for body in bodies]
    for task in tasks:
        exits.callback(task.cancel)
    return tasks


@pytest.mark.parametrize(
    ("requests", "hosts", "proxied"),
    [(4, 1, False), (40, 64, False), (40, 1, True)],
    ids=["one host", "many hosts", "through a proxy"],
)
async def test_silent_hosts_hold_up_no_other_download(start, exits, requests, hosts, proxied):
    held = set()

    async def host(reader, writer):
        if b"/small" in await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok")
        else:
            held.add(writer)
            await reader.read()
            held.remove(writer)
        writer.close()

    silent = [await listening(exits, host) for _ in range(hosts)]
    stack = await start("decode", media=LOOPBACK, variables={"HTTP_PROXY": silent[0]} if proxied else {})
    async with router_process(stack, cap=256 * MIB):
        urls = [f"http://{silent[index % hosts]}/{index}" for index in range(64)]
        waiting = crowd(exits, stack, [urls] * requests)
        await eventually(lambda: len(held) >= min(requests * 16, 256), "the silent downloads to begin")

        answer = await stack.ask(*(stack.image(f"http://{silent[0]}/small{index}") for index in range(3)))

        assert answer.status == 200
        assert not any(task.done() for task in waiting)
        assert len(held) <= 256 + requests
        for task in waiting:
            task.cancel()
        await eventually(lambda: not held, "the downloads to end with their requests")
        crowd(exits, stack, [urls])
        await eventually(lambda: len(held) == 16, "a request to borrow the slots that came back")


@pytest.fixture
def names(monkeypatch):
    """Stand in for the name server. Names with `silent` in them wait, and are in the list that this yields."""
    waiting, over, real = [], threading.Event(), socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        if "silent" in host:
            waiting.append(host)
            over.wait()
        if "silent" in host or host.startswith(("missing", "failing")):
            raise socket.gaierror(socket.EAI_NONAME if host.startswith("missing") else socket.EAI_AGAIN, "no")
        return real("127.0.0.1" if host.endswith(".test") else host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(url_policy, "is_public", lambda address: address == "127.0.0.1")
    yield waiting
    over.set()


@pytest.mark.parametrize(
    ("silent", "threads", "other"),
    [("{}.silent.test", 4, "public.test"), ("silent{}.test", 128, "listed.test")],
    ids=["one domain", "many domains"],
)
async def test_silent_name_servers_hold_up_no_other_lookup_and_no_hashing(
    start, exits, flaky, names, silent, threads, other
):
    url, _ = await flaky()
    stack = await start("decode", media={"allowed_hosts": ["listed.test"]})
    urls = [url.replace("127.0.0.1", silent.format(index)) for index in range(256)]
    waiting = crowd(exits, stack, [urls[index::16] for index in range(16)])
    await eventually(lambda: len(names) >= threads, "the silent lookups to begin")

    async with asyncio.timeout(20):
        answer = await stack.ask(stack.image(url.replace("127.0.0.1", other)), stack.image(bytes(2 * MIB)))

    assert (answer.status, len(names)) == (200, threads)
    assert not any(task.done() for task in waiting)


@pytest.mark.parametrize(("name", "status"), [("missing.test", 422), ("failing.test", 502)])
async def test_a_failed_lookup_is_the_urls_fault_only_if_there_is_no_such_name(
    start, names, short_pauses, name, status
):
    stack = await start("decode")
    answer = await stack.ask(stack.image(f"http://{name}/"))
    assert answer.status == status
    assert name in answer.error


@pytest.mark.parametrize(
    ("limits", "sent"), [({"max_in_flight": 4}, 0), ({"max_total_size": 16 * MIB + 4096}, 3 * MIB)], ids=str
)
async def test_requests_whose_hosts_have_gone_silent_give_way_when_the_router_is_full(start, exits, limits, sent):
    async def host(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (sent + 1) + bytes(sent))
        await reader.read()
        writer.close()

    stack = await start("decode", media=LOOPBACK, limits=limits)
    async with router_process(stack, cap=256 * MIB):
        waiting = crowd(exits, stack, [[f"http://{await listening(exits, host)}/"]] * 4)
        async with asyncio.timeout(20):  # less than a download may take
            while (await stack.metric("epd_router_requests_in_flight") < 4) or (
                await stack.metric("epd_router_held_bytes") < 4 * sent * 4 // 3
            ):
                pass
            while (await stack.ask(stack.image(bytes(8192)))).status == 429:
                pass
            done, rest = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        assert len(stack.decode.calls) == 1
        assert ([task.result().status for task in done], len(rest)) == ([429], 3)
