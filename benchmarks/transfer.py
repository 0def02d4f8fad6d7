"""One embedding through the bundled encoder-cache path, beside the same bytes through a bare TCP socket.

The producer is another process, on loopback. Ours is timed from the scheduler's order to fetch until the tensor is in
the runner's cache, with a new item each round. The socket is timed from a one-byte request until a buffer that it
reuses is full. The two take turns, the figure is the median, and the bytes are checked outside the timed part.
"""

import contextlib
import multiprocessing
import secrets
import socket
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from benchmarks.table import Row
from epd_connector.encoder.orders import ConsumerOrders, Fetch, ProducerOrders, Promise
from epd_connector.encoder.receiver import EmbeddingReceiver
from epd_connector.encoder.sender import EmbeddingSender
from epd_connector.handoff import Peer
from epd_connector.keys import ClusterKey
from epd_connector.memory.region import memory_of
from epd_connector.settings import EncoderCacheSettings
from epd_connector.stats import Stats
from epd_connector.wire.handshake import Credentials

MIB = 1 << 20
WIDTH = 4096
HOST = "127.0.0.1"
CPU = torch.device("cpu")
SETTINGS = EncoderCacheSettings(buffer_size=128 * MIB)
WARM_UP = 8
POLL = 50e-6
WORK = ((1 * MIB, 200, None), (32 * MIB, 40, 0.6))  # bytes, rounds, target


def run() -> list[Row]:
    torch.set_num_threads(1)
    rows = []
    with _producer() as (orders, peer, bare, receiver):
        for size, rounds, target in WORK:
            ours, raw, buffer = [], [], torch.empty(size, dtype=torch.uint8)
            for number in range(WARM_UP + rounds):
                expected = _embedding(size, number)
                orders.send((size, number))
                orders.recv()
                ours.append(_time_bundled(receiver, Fetch(f"{size}-{number}", peer, len(expected)), expected))
                raw.append(_time_bare(bare, buffer, expected))
            speeds = [size / statistics.median(times[WARM_UP:]) / 1e9 for times in (ours, raw)]
            rows.append(Row(f"One {size // MIB} MiB embedding", "GB/s", speeds[0], "raw TCP", speeds[1], target))
    return rows


def _embedding(size: int, number: int) -> torch.Tensor:
    return torch.arange(number, number + size // 4, dtype=torch.int32).view(torch.bfloat16).view(-1, WIDTH)


def _time_bundled(receiver: EmbeddingReceiver, fetch: Fetch, expected: torch.Tensor) -> float:
    runner_cache: dict[str, torch.Tensor] = {}
    start = time.perf_counter()
    receiver.step(ConsumerOrders(fetch=[fetch]), runner_cache)
    while not (outcomes := receiver.take_outcomes()):
        time.sleep(POLL)
    if outcomes[0].failure:
        raise RuntimeError(f"the transfer failed: {outcomes[0].failure}")
    receiver.step(ConsumerOrders(load=[fetch.identifier]), runner_cache)
    seconds = time.perf_counter() - start
    _check(runner_cache[fetch.identifier], expected)
    receiver.step(ConsumerOrders(drop=[fetch.identifier]), runner_cache)
    return seconds


def _time_bare(connection: socket.socket, buffer: torch.Tensor, expected: torch.Tensor) -> float:
    rest = memory_of(buffer)
    start = time.perf_counter()
    connection.sendall(b"?")
    while rest:
        if not (received := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the producer has gone")
        rest = rest[received:]
    seconds = time.perf_counter() - start
    _check(buffer, expected)
    return seconds


def _check(found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(found.view(torch.int64).view(-1), expected.view(torch.int64).view(-1)):
        raise RuntimeError("the bytes differ from those that were sent")


@contextlib.contextmanager
def _producer() -> Iterator[tuple[Connection, Peer, socket.socket, EmbeddingReceiver]]:
    credentials = Credentials(ClusterKey(secrets.token_hex()), {})
    with socket.create_server((HOST, 0)) as control, socket.create_server((HOST, 0)) as data:
        peer = Peer(HOST, control.getsockname()[1], data.getsockname()[1])
    mine, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, peer, credentials), daemon=True)
    process.start()
    theirs.close()
    receiver = EmbeddingReceiver(credentials, SETTINGS, CPU, Stats())
    try:
        with socket.create_connection((HOST, mine.recv())) as bare:
            bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield mine, peer, bare, receiver
    finally:
        receiver.close()
        process.terminate()
        process.join()


def _serve(orders: Connection, peer: Peer, credentials: Credentials) -> None:
    torch.set_num_threads(1)
    sender = EmbeddingSender(peer, credentials, SETTINGS, CPU, Stats())
    with socket.create_server((HOST, 0)) as listener:
        orders.send(listener.getsockname()[1])
        bare, _ = listener.accept()
    bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        size, number = orders.recv()
        name, output = f"{size}-{number}", _embedding(size, number)
        sender.begin_step(ProducerOrders(promise=[Promise(name, name)]), {name: output})
        with sender.store.reading(name, time.monotonic() + SETTINGS.transfer_timeout):
            orders.send("saved")
            bare.recv(1)
            bare.sendall(memory_of(output))
        sender.store.release(name)
