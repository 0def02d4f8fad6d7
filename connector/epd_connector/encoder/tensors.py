"""One item's embeddings as bytes: on a link, and as a safetensors file.

The safetensors package would copy them, and hold the engine loop's GIL meanwhile. So its header is made here.
"""

import struct

import msgspec
import torch

from epd_connector.encoder.store import Output
from epd_connector.failures import Reason, TransferError
from epd_connector.handoff import Count
from epd_connector.memory.host import HostMemory
from epd_connector.wire.link import Link
from epd_connector.wire.messages import Item

HEADER_SIZE = 128
"""What is written, padded so that the values are aligned."""

_DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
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


def receive(link: Link, item: Item, rows: int, limit: int, memory: HostMemory) -> Output:
    """The bytes that follow `item`, if it is what the prompt has room for."""
    dtype = _DTYPES.get(item.dtype)
    if dtype is None or item.rows != rows:
        raise TransferError(
            Reason.WRONG_LAYOUT,
            f"the prompt has room for {rows} embeddings, but the encoder made {item.rows} of {item.dtype}; "
            "do both pools have the same processor options?",
        )
    size = item.rows * item.width * dtype.itemsize
    if size > limit:
        raise TransferError(Reason.TOO_LARGE, f"the item has {size} bytes, and the buffer {limit}")
    output = Output(item, memory.take(size))
    link.receive_into([output.memory])
    return output


def as_tensor(output: Output) -> torch.Tensor:
    item = output.shape
    return torch.frombuffer(output.memory, dtype=_DTYPES[item.dtype]).view(item.rows, item.width)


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
