"""One item's embeddings as a safetensors file.

The safetensors package would copy them, and hold the engine loop's GIL meanwhile. So its header is made here.
"""

import struct

import msgspec

from epd_connector.encoder.tensors import Output
from epd_connector.handoff import Count
from epd_connector.wire.messages import Item

HEADER_SIZE = 128
"""What is written, padded so that the values are aligned."""

_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_CODES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int64": "I64", "int32": "I32", "uint8": "U8"}
_NAMES = {code: name for name, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[Count, Count]
    data_offsets: tuple[int, int]


class _Header(msgspec.Struct):
    embeddings: _Tensor


def as_safetensors(output: Output) -> list[memoryview] | None:
    """The file in parts, or None for a dtype that is not stored."""
    item = output.shape
    if item.dtype not in _CODES:
        return None
    header = _Header(_Tensor(_CODES[item.dtype], (item.rows, item.width), (0, len(output.memory))))
    text = msgspec.json.encode(header).ljust(HEADER_SIZE - _LENGTH.size)
    return [memoryview(_LENGTH.pack(len(text)) + text), output.memory]


def from_safetensors(file: memoryview) -> Output:
    """The file is authenticated, so it is one that `as_safetensors` made."""
    start = _LENGTH.size + _LENGTH.unpack_from(file)[0]
    tensor = msgspec.json.decode(file[_LENGTH.size : start], type=_Header).embeddings
    return Output(Item(*tensor.shape, _NAMES[tensor.dtype]), file[start:])
