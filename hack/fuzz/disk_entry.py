"""An entry's file is the input, or is damaged as the input says, or has the input sealed in it with the right key."""

import contextlib
import io
import struct
import tempfile

from epd_connector.contracts.keys import ClusterKey
from epd_connector.disk.entry import Namespace
from epd_connector.disk.faults import DiskError, Fault
from epd_connector.encoder.disk_cache import as_safetensors, from_safetensors
from epd_connector.encoder.store import EncoderOutput
from epd_connector.transport.messages import Item

NAMESPACE = Namespace(ClusterKey("the key of the fuzzed store"), {"weights": "a"})
NAME = NAMESPACE.name(b"item")
CONTENT = bytes(range(100))
ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4, "uint8": 1}
ITEM_SIZES |= {"float8_e4m3fn": 1, "float8_e5m2": 1}


def sealed(*parts):
    file = io.BytesIO()
    NAMESPACE.seal(NAME, [memoryview(part) for part in parts], file, contextlib.nullcontext)
    return file.getvalue()


def unsealed(data, name=NAME):
    """Returns the content of a file with these bytes, or None if the file is refused as corrupt."""
    memory = bytearray()

    def allocate(size):
        assert size < len(data)
        memory.extend(bytes(size))
        return memoryview(memory)

    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        try:
            NAMESPACE.unseal(name, file, allocate, contextlib.nullcontext)
        except DiskError as error:
            assert error.fault is Fault.CORRUPT
            return None
    return bytes(memory)


def embeddings_in(content):
    """Returns the embeddings, which must fill their shape exactly, or None if the content is refused as corrupt."""
    try:
        output = from_safetensors(memoryview(content))
    except DiskError as error:
        assert error.fault is Fault.CORRUPT
        return None
    item = output.shape
    assert len(output.memory) == item.rows * item.width * ITEM_SIZES[item.dtype]
    assert content.endswith(output.memory)
    return output


def as_the_file(data):
    assert unsealed(data) in (None, CONTENT)


def as_damage(data):
    """The first byte gives the file's length, and each further pair a place and the bits to flip there."""
    whole = sealed(CONTENT)
    damaged = bytearray(whole.ljust(256)[: data[0] if data else 0])
    for place, bits in zip(data[1::2], data[2::2], strict=False):
        if place < len(damaged):
            damaged[place] ^= bits
    assert unsealed(damaged) == (CONTENT if damaged == whole else None)


def as_the_content(data):
    assert unsealed(sealed(data[:7], data[7:])) == data
    embeddings_in(data)


def as_the_header(data):
    as_the_content(struct.pack("<Q", len(data)) + data + bytes(24))


USES = [as_the_file, as_damage, as_the_content, as_the_header]


def run(data: bytes) -> None:
    if data:
        USES[data[0] % len(USES)](data[1:])


_FILES = [
    b"".join(as_safetensors(EncoderOutput(Item(3, 8 // size, dtype), memoryview(bytes(24)))))
    for dtype, size in ITEM_SIZES.items()
]
SEEDS = [
    b"\0" + sealed(CONTENT),
    b"\1" + bytes([len(sealed(CONTENT))]),
    *(b"\2" + file for file in _FILES),
    *(b"\3" + file[8:-24].rstrip() for file in _FILES),
]
