"""Copies in and out of tensors. This needs only torch, so the `gpu` cases run on any machine with an accelerator."""

import contextlib
import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from epd_connector.contracts.failures import TransferError
from epd_connector.memory import region, streams
from epd_connector.memory.copier import Copier, download, upload
from epd_connector.memory.host import HostMemory
from epd_connector.memory.region import Region, as_bytes
from rig.lazy_streams import LazyStream

MIB = 1 << 20
ACCELERATOR = pytest.param("accelerator", marks=pytest.mark.gpu)
WITH_STREAMS = pytest.mark.parametrize("device", ["lazy streams", ACCELERATOR], indirect=True)
ROWS_FROM, ROWS_TO = [*range(63, 20, -1)], [*range(3, 46)]


def soon():
    return time.monotonic() + 30


@pytest.fixture(params=["direct", "staged", ACCELERATOR])
def device(request, monkeypatch):
    if request.param in ("staged", "lazy streams"):
        monkeypatch.setattr(region, "SHORTEST_RUN", 1 << 60)
    if request.param == "lazy streams":
        compute = LazyStream()
        monkeypatch.setattr(streams, "current_stream", lambda _: compute)
        monkeypatch.setattr(streams, "side_stream", lambda _: LazyStream())
    if request.param != "accelerator":
        return torch.device("cpu")
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
    return torch.empty(1, device=torch.accelerator.current_accelerator()).device


def noise(*shape, device, seed=0):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).to(device)


def pages(device, seed=0):
    """Two layers of 4 MiB, so a mebibyte of staging is used many times over."""
    return noise(2, 64, 4, 16, 1024, device=device, seed=seed)


def reader_of(data):
    wire = io.BytesIO(data)
    return lambda buffers: [*map(wire.readinto, buffers)]


def bytes_of(tensor):
    return tensor.cpu().numpy().tobytes()


@contextlib.contextmanager
def queued_behind_slow_work(device):
    """What the block does to tensors has not yet happened when it ends."""
    if device.type != "cpu":
        square = torch.ones(8192, 8192, device=device)
        for _ in range(20):
            square @ square
    with streams.current_stream(device):
        yield


def on_another_thread(call, *args):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call, *args).result()


@pytest.mark.parametrize("device", ["direct", "staged", "lazy streams", ACCELERATOR], indirect=True)
@pytest.mark.parametrize("heads", [slice(0, 4), slice(1, 3)])
def test_scattered_pages_arrive_and_their_neighbours_stay(device, heads):
    source = pages(device)
    target = torch.zeros_like(source)
    copier, wire = Copier(device, memory_limit=MIB), io.BytesIO()

    copier.read(
        [Region(layer[:, heads], ROWS_FROM) for layer in source], wire.writelines, copier.record_event(), soon()
    )
    regions = [Region(layer[:, heads], ROWS_TO) for layer in target]
    copier.write(regions, reader_of(wire.getvalue()), copier.record_event(), soon())

    expected = torch.zeros_like(source)
    expected[:, ROWS_TO, heads] = source[:, ROWS_FROM, heads]
    assert torch.equal(target, expected)
    assert copier.allocated <= MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("width", [1, 511, None])
def test_embeddings_go_to_the_host_and_back(device, dtype, width):
    output = noise(700, 4096, device=device).view(dtype)[100:, :width]
    copier = Copier(device, memory_limit=MIB)
    download(output, memory := HostMemory().take(output.nbytes), copier, copier.record_event(), soon())
    host = torch.frombuffer(memory, dtype=dtype).view(output.shape)
    assert torch.equal(as_bytes(upload(host, device, copier, soon())), as_bytes(output))


@WITH_STREAMS
def test_pages_are_not_read_before_they_are_computed(device):
    cache, computed = pages(device), pages(device, seed=1)
    copier, wire = Copier(device, memory_limit=MIB), io.BytesIO()
    with queued_behind_slow_work(device):
        cache.copy_(computed)
    on_another_thread(
        copier.read, [Region(layer, ROWS_FROM) for layer in cache], wire.writelines, copier.record_event(), soon()
    )
    assert wire.getvalue() == bytes_of(computed[:, ROWS_FROM])


@WITH_STREAMS
def test_pages_are_not_written_before_their_last_owner_is_done(device):
    cache, earlier, arriving = (pages(device, seed) for seed in range(3))
    copier, source = Copier(device, memory_limit=MIB), reader_of(bytes_of(arriving[:, ROWS_TO]))
    with queued_behind_slow_work(device):
        cache.copy_(earlier)
    on_another_thread(copier.write, [Region(layer, ROWS_TO) for layer in cache], source, copier.record_event(), soon())
    streams.current_stream(device).synchronize()
    assert torch.equal(cache[:, ROWS_TO], arriving[:, ROWS_TO])


@WITH_STREAMS
def test_a_write_that_fails_leaves_no_copy_on_its_way(device):
    def breaks_at_the_second_chunk(buffers):
        next(chunks)(buffers)

    cache, copier = pages(device), Copier(device, memory_limit=MIB)
    chunks = iter([reader_of(bytes(MIB))])
    with pytest.raises(StopIteration):
        copier.write([Region(cache[0], range(64))], breaks_at_the_second_chunk, copier.record_event(), soon())
    assert not cache[0, :8].any()


@WITH_STREAMS
def test_an_upload_takes_its_turn_in_the_compute_stream_without_waiting_for_it(device):
    before, arriving = (noise(64, 8192, device=device, seed=seed) for seed in range(2))
    target, seen_earlier, seen_later = before.clone(), torch.zeros_like(before), torch.zeros_like(before)
    copier, source = Copier(device, memory_limit=MIB), reader_of(bytes_of(arriving))

    with queued_behind_slow_work(device):
        seen_earlier.copy_(target)
    copier.write_on_compute_stream([Region(target, range(64))], source, soon())
    assert device.type != "cpu" or not seen_earlier.any()
    with streams.current_stream(device):
        seen_later.copy_(target)
    streams.current_stream(device).synchronize()

    assert torch.equal(seen_earlier, before)
    assert torch.equal(seen_later, arriving)


def test_the_device_copies_one_chunk_while_the_network_has_the_other(monkeypatch):
    def sink(_):
        still_queued.append(len(side.queued))

    side, still_queued = LazyStream(), []
    monkeypatch.setattr(region, "SHORTEST_RUN", 1 << 60)
    monkeypatch.setattr(streams, "side_stream", lambda _: side)
    Copier(torch.device("cpu"), memory_limit=MIB).read([Region(pages("cpu")[0], range(24))], sink, None, soon())
    assert still_queued == [1, 1, 0]


def test_a_wait_for_staging_buffers_ends(monkeypatch):
    monkeypatch.setattr(region, "SHORTEST_RUN", 1 << 60)
    copier, regions = Copier(torch.device("cpu"), memory_limit=MIB), [Region(noise(4, 8, device="cpu"), [1])]
    with pytest.raises(TransferError, match="buffer_full"):
        copier.read(regions, lambda _: copier.read(regions, print, None, time.monotonic()), None, soon())


def test_a_buffer_smaller_than_two_pages_is_refused():
    with pytest.raises(ValueError, match=f"buffer_size must be at least {2 * MIB}"):
        Copier(torch.device("cpu"), memory_limit=MIB, largest_row=MIB)


@pytest.mark.parametrize("holder", [lambda memory: torch.frombuffer(memory, dtype=torch.float32), memoryview])
def test_host_memory_is_reused_only_once_nothing_refers_to_it(holder):
    host = HostMemory()
    memory = host.take(MIB)
    memory[:] = b"x" * MIB
    view = holder(memory)[5:]
    del memory
    second = host.take(MIB)
    assert second == bytes(MIB)
    del view
    assert host.take(2 * MIB)[:MIB] == b"x" * MIB
