"""Copies in and out of tensors. This needs only torch, so the `gpu` cases run on any machine with an accelerator."""

import io
import time

import pytest
import torch

from epd_connector.failures import TransferError
from epd_connector.memory import region
from epd_connector.memory.copier import Copier
from epd_connector.memory.embeddings import download, upload
from epd_connector.memory.host import HostMemory
from epd_connector.memory.region import Region, as_bytes

MIB = 1 << 20


def soon():
    return time.monotonic() + 30


@pytest.fixture(params=["direct", "staged", pytest.param("accelerator", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "staged":
        monkeypatch.setattr(region, "SHORTEST_RUN", 1 << 60)
    if request.param != "accelerator":
        return torch.device("cpu")
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
    return torch.empty(1, device=torch.accelerator.current_accelerator()).device


def noise(*shape, device):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("heads", [slice(0, 4), slice(1, 3)])
def test_scattered_pages_arrive_and_their_neighbours_stay(device, heads):
    source, rows_from, rows_to = noise(2, 64, 4, 16, 1024, device=device), [*range(63, 20, -1)], [*range(3, 46)]
    target = torch.zeros_like(source)
    copier, wire = Copier(device, budget=MIB), io.BytesIO()

    copier.read([Region(layer[:, heads], rows_from) for layer in source], wire.writelines, copier.mark(), soon())
    wire.seek(0)
    regions = [Region(layer[:, heads], rows_to) for layer in target]
    copier.write(regions, lambda buffers: [*map(wire.readinto, buffers)], copier.mark(), soon())

    expected = torch.zeros_like(source)
    expected[:, rows_to, heads] = source[:, rows_from, heads]
    assert torch.equal(target, expected)
    assert copier.allocated <= MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_embeddings_go_to_the_host_and_back(device, dtype):
    output = noise(700, 4096, device=device).view(dtype)[100:, :512]
    copier = Copier(device, budget=MIB)
    host = HostMemory().take(output.nbytes).view(dtype).view(output.shape)
    download(output, host, copier, copier.mark(), soon())
    assert torch.equal(as_bytes(upload(host, device, copier, soon())), as_bytes(output))


def test_a_wait_for_staging_buffers_ends(monkeypatch):
    monkeypatch.setattr(region, "SHORTEST_RUN", 1 << 60)
    copier, regions = Copier(torch.device("cpu"), budget=MIB), [Region(noise(4, 8, device="cpu"), [1])]
    with pytest.raises(TransferError, match="buffer_full"):
        copier.read(regions, lambda _: copier.read(regions, print, None, time.monotonic()), None, soon())


def test_a_buffer_smaller_than_two_pages_is_refused():
    with pytest.raises(ValueError, match=f"buffer_size must be at least {2 * MIB}"):
        Copier(torch.device("cpu"), budget=MIB, largest_row=MIB)


def test_host_memory_is_reused_only_once_nothing_refers_to_it():
    memory = HostMemory()
    view = memory.take(MIB).fill_(1).view(torch.float32)[5:]
    second = memory.take(MIB)
    assert not second.any()
    del view
    assert memory.take(2 * MIB)[:MIB].all()
