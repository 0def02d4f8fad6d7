"""This takes the figures and prints them as JSON. `benchmarks.router` runs it inside a private network."""

import asyncio
import base64
import contextlib
import io
import itertools
import json
import os
import resource
import statistics
import time
from collections.abc import Callable

import aiohttp
import uvloop
from PIL import Image

from benchmarks.routers import entrants
from benchmarks.routers.backends import HOSTS, PORT, QUICK_TOKENS, TOKENS
from benchmarks.routers.entrants import EXAMPLE, OURS, RUST, Entrant
from epd_connector.contracts.journal import MARK_START

AT_ONCE, TURNS = 8, 7
STREAMS = CHOICES = 1000
QUICK_STREAMS = 50
ENGINES_IN_A_POOL = 32
LARGE_BODIES, LARGE_AT_ONCE = 24, 4
_numbers = itertools.count()


def _body(*parts: object, **fields: object) -> bytes:
    content = [*parts, {"type": "text", "text": "Describe this in a few words."}]
    chat = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 64, **fields}
    return json.dumps(chat, separators=(",", ":")).encode()


def _images(size: int, **fields: object) -> Callable[[], bytes]:
    """Return a maker of bodies. Each image is new, so that no cache flatters a router, and begins as a real JPEG."""
    Image.new("RGB", (64, 64)).save(jpeg := io.BytesIO(), "JPEG")
    data = base64.b64encode(jpeg.getvalue() + os.urandom(size - jpeg.tell())).decode()
    url = f"data:image/jpeg;base64,{data[:-16]}NUMBER{data[-4:]}"
    head, _, tail = _body({"type": "image_url", "image_url": {"url": url}}, **fields).rpartition(b"NUMBER")
    return lambda: b"%b%012d%b" % (head, next(_numbers), tail)


async def _ask(session: aiohttp.ClientSession, entrant: Entrant, body: bytes) -> bytes:
    url, headers = f"http://127.0.0.1:{entrant.port}/v1/chat/completions", {"Content-Type": "application/json"}
    async with session.post(url, data=aiohttp.BytesPayload(body), headers=headers) as response:
        content = await response.read()
    if response.status != 200:
        raise RuntimeError(f"port {entrant.port} answered {response.status}: {content[:300]!r}")
    return content


def _received() -> dict[str, dict[str, int]]:
    return {role: json.loads(entrants.get(host, PORT, "/received") or b"") for role, host in HOSTS.items()}


async def _turn(session: aiohttp.ClientSession, entrant: Entrant, make: Callable[[], bytes], count: int) -> float:
    async def client() -> None:
        for _ in range(count // AT_ONCE):
            await _ask(session, entrant, make())

    before, start = _received(), entrant.cpu_seconds()
    await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    spent, after = entrant.cpu_seconds() - start, _received()
    if any(after[role]["calls"] - before[role]["calls"] != count for role in ("prefill", "decode")):
        raise RuntimeError(f"port {entrant.port} did not call prefill and decode once for each request")
    return spent / count * 1000


async def _cpu(session: aiohttp.ClientSession, routers: dict[str, Entrant]) -> dict[str, dict[str, float]]:
    figures = {}
    for work, make, count in ("text", _body, 2000), ("image", _images(200_000), 800):
        turns = [[await _turn(session, one, make, count) for one in routers.values()] for _ in range(1 + TURNS)][1:]
        figures[work] = dict(zip(routers, map(statistics.median, zip(*turns, strict=True)), strict=True))
    return figures


async def _choosing(session: aiohttp.ClientSession, router: Entrant) -> float:
    """Return the CPU time for a text of 2 KB, half of which all requests share, while the router picks each path."""

    async def client() -> None:
        for _ in range(CHOICES // AT_ONCE):
            texts = ({"type": "text", "text": text} for text in ("x" * 1000, os.urandom(500).hex()))
            await _ask(session, router, _body(*texts))

    turns = []
    for _ in range(1 + TURNS):
        start = router.cpu_seconds()
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
        turns.append((router.cpu_seconds() - start) / CHOICES * 1000)
    return statistics.median(turns[1:])


async def _token_turn(session: aiohttp.ClientSession, router: Entrant, **fields: object) -> float:
    body, start = _body(stream=True, user="quick", **fields), router.cpu_seconds()
    streams = await asyncio.gather(*(_ask(session, router, body) for _ in range(QUICK_STREAMS)))
    if any(stream.count(b" word") != QUICK_TOKENS or MARK_START in stream for stream in streams):
        raise RuntimeError("a stream was cut short, or kept its marks")
    return (router.cpu_seconds() - start) / (QUICK_STREAMS * QUICK_TOKENS) * 1e6


async def _tokens(session: aiohttp.ClientSession, router: Entrant) -> list[float]:
    """Return the CPU time for a token of a stream that can be continued, and of one that has no journal."""
    turns = [
        (await _token_turn(session, router), await _token_turn(session, router, return_weight_versions=True))
        for _ in range(TURNS)
    ]
    return list(map(statistics.median, zip(*turns, strict=True)))


async def _streams(session: aiohttp.ClientSession, router: Entrant) -> float:
    """Return the process's peak memory. The streams start over two seconds, and last for ten."""
    make = _images(200_000, stream=True)

    async def stream(number: int) -> None:
        await asyncio.sleep(2 * number / STREAMS)
        if (await _ask(session, router, make())).count(b" word") != TOKENS:
            raise RuntimeError("a stream was cut short")

    streaming, most, open_at_once = asyncio.gather(*map(stream, range(STREAMS))), 0, 0
    while not streaming.done():
        await asyncio.wait([streaming], timeout=0.1)
        most = max(most, router.process.memory_info().rss)
        open_at_once = max(open_at_once, router.process.num_fds())
    await streaming
    if open_at_once < 2 * STREAMS:
        raise RuntimeError("the streams were not all open at once")
    return most / (1 << 20)


def _probe(router: Entrant, going: Callable[[], bool]) -> float:
    slowest = 0.0
    while going():
        start = time.perf_counter()
        assert entrants.get("127.0.0.1", router.port, "/health")
        slowest = max(slowest, time.perf_counter() - start)
        time.sleep(0.005)
    return slowest * 1000


async def _health(session: aiohttp.ClientSession, router: Entrant) -> tuple[float, float]:
    """Return the slowest response while idle, and while the bodies arrive. They are made first, which holds the GIL."""
    end, make = time.monotonic() + 1, _images((50 << 20) * 3 // 4)
    idle = await asyncio.to_thread(_probe, router, lambda: time.monotonic() < end + 1)

    async def client(body: bytes) -> None:
        for _ in range(LARGE_BODIES // LARGE_AT_ONCE):
            await _ask(session, router, body)

    sending = asyncio.gather(*map(client, [make() for _ in range(LARGE_AT_ONCE)]))
    return idle, (await asyncio.gather(asyncio.to_thread(_probe, router, lambda: not sending.done()), sending))[0]


async def _measure() -> dict[str, object]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with contextlib.ExitStack() as running:
            running.enter_context(entrants.backends())
            starters = {OURS: entrants.ours, EXAMPLE: entrants.example, RUST: entrants.rust}
            routers = {name: running.enter_context(start(9000 + n)) for n, (name, start) in enumerate(starters.items())}
            cpu = await _cpu(session, routers)
            idle_memory = routers[OURS].process.memory_info().rss / (1 << 20)
            memory = idle_memory, await _streams(session, routers[OURS])
            tokens, choosing = await _tokens(session, routers[OURS]), []
            for port, each in (9010, 1), (9011, ENGINES_IN_A_POOL):
                with entrants.ours(port, each, "auto") as router:
                    choosing.append(await _choosing(session, router))
            health = await _health(session, routers[OURS])
            return {"cpu": cpu, "tokens": tokens, "choosing": choosing, "memory": memory, "health": health}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(json.dumps(uvloop.run(_measure())))
