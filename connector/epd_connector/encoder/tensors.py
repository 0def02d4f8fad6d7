"""One item's embeddings in host memory: read from a link, and seen as a tensor."""

import torch

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.encoder.output import Output
from epd_connector.memory.host import HOST_MEMORY
from epd_connector.transport.link import Link
from epd_connector.transport.messages import Item

_DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def receive(link: Link, item: Item, rows: int, limit: int) -> Output:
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
    output = Output(item, HOST_MEMORY.take(size))
    link.receive_into([output.memory])
    return output


def as_tensor(output: Output) -> torch.Tensor:
    item = output.shape
    return torch.frombuffer(output.memory, dtype=_DTYPES[item.dtype]).view(item.rows, item.width)
