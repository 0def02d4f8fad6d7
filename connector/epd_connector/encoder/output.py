"""This module holds one item's embeddings as bytes, and writes and reads them as a safetensors file, without torch.

The safetensors package would copy them, and hold the engine loop's GIL meanwhile. So its header is made here.
"""

import struct
from typing import NamedTuple

import msgspec

from epd_connector.contracts.handoff import Count
from epd_connector.disk.faults import DiskError, Fault
from epd_connector.transport.messages import Item


class EncoderOutput(NamedTuple):
    """An output is one item's embeddings in host memory.

    It is no tensor, because each call into torch would give up the GIL and wait for the engine loop to give it back.
    """

    shape: Item
    memory: memoryview


HEADER_SIZE = 128
"""What is written, padded so that the values are aligned."""

_DTYPES = {
    # The code in the file: torch's name, and the bytes of one value.
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "U8": ("uint8", 1),
}
_CODES = {name: code for code, (name, _) in _DTYPES.items()}
_LENGTH = struct.Struct("<Q")


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[Count, Count]
    data_offsets: tuple[int, int]


class _Header(msgspec.Struct):
    embeddings: _Tensor


def as_safetensors(output: EncoderOutput) -> list[memoryview] | None:
    """Return the file in parts, or None for a dtype that is not stored."""
    item = output.shape
    if item.dtype not in _CODES:
        return None
    header = _Header(_Tensor(_CODES[item.dtype], (item.rows, item.width), (0, len(output.memory))))
    text = msgspec.json.encode(header).ljust(HEADER_SIZE - _LENGTH.size)
    return [memoryview(_LENGTH.pack(len(text)) + text), output.memory]


def from_safetensors(file: memoryview) -> EncoderOutput:
    """Return the embeddings without a copy, or raise DiskError if the header does not describe the values."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(file)[0]
        tensor = msgspec.json.decode(file[_LENGTH.size : start], type=_Header).embeddings
        dtype, value_size = _DTYPES[tensor.dtype]
    except (struct.error, ValueError, RecursionError, KeyError):
        raise DiskError(Fault.CORRUPT, "an entry has no header of embeddings") from None
    (rows, width), values = tensor.shape, file[start:]
    if tensor.data_offsets != (0, len(values)) or rows * width * value_size != len(values):
        raise DiskError(Fault.CORRUPT, f"an entry's {len(values)} bytes are not {rows} by {width} of {dtype}")
    return EncoderOutput(Item(rows, width, dtype), values)
