"""Every release must open `format-1/` as it is, so it is never written anew."""

import json
import shutil
import struct

import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rig.disks import FORMAT_1, FORMAT_1_IDENTITY, FORMAT_1_KEY, entries_in, offload

TENSOR = b'{"embeddings":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}'.ljust(120)
ENTRIES = {
    "empty": b"",
    "chunk": bytes(range(256)) * 16,
    "uuid:picture": struct.pack("<Q120s6f", 120, TENSOR, *range(6)),
}


@pytest.mark.parametrize("journal", [True, False])
def test_a_store_in_format_1_opens_whole(opened, tmp_path, journal):
    folder = shutil.copytree(FORMAT_1, tmp_path / "ssd", ignore=None if journal else shutil.ignore_patterns("journal"))
    store = opened(offload(folder), key=FORMAT_1_KEY, identity=FORMAT_1_IDENTITY)
    assert {key: store.get(key) for key in ENTRIES} == ENTRIES
    assert (len(entries_in(folder)), store.figures["disk_stale_bytes:ssd"], store.failures) == (len(ENTRIES), 0, {})


def read_by_the_manual(folder, key):
    """docs/storage-format.md, without any of the product's code."""
    root = blake3(FORMAT_1_KEY.encode(), derive_key_context="epd.dev disk store").digest()
    secret = blake3(
        json.dumps([1, FORMAT_1_IDENTITY], sort_keys=True, separators=(",", ":")).encode(), key=root
    ).digest(68)
    name = f"{secret[64:].hex()}-{blake3(key.encode(), key=secret[:32]).hexdigest(16)}"
    file = (folder / name).read_bytes()
    assert struct.unpack("<8sIQ", file[:20]) == (b"EPDENTRY", 1, len(file) - 80)
    cipher = AESGCM(blake3(file[20:52] + name.encode(), key=secret[32:64]).digest())
    return cipher.decrypt(file[52:64], file[64:], file[:64])


def test_the_manual_describes_the_fixture_and_what_is_written_today(opened, tmp_path):
    store, large = (
        opened(offload(tmp_path, 8 << 20), key=FORMAT_1_KEY, identity=FORMAT_1_IDENTITY),
        bytes(range(251)) * 10_000,
    )
    assert store.put("large", large)
    assert read_by_the_manual(tmp_path, "large") == large
    assert {key: read_by_the_manual(FORMAT_1, key) for key in ENTRIES} == ENTRIES
