"""Every message between ranks, as MessagePack. Changing one means a new `WIRE_VERSION`."""

from typing import Annotated

import msgspec
from msgspec import Meta

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.handoff import Count, Name

WIRE_VERSION = 3
MAX_MESSAGE = 4 << 20

Index = Annotated[int, Meta(ge=0, lt=1 << 31)]


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Hello(_Message, frozen=True):
    """A consumer's first message, once both sides have proved the key."""

    identity: dict[str, str]


class Welcome(_Message, frozen=True):
    heads: tuple[Count, ...] = ()
    """From a prefill rank: how many KV heads it has in each layer."""


class Refusal(_Message, frozen=True):
    reason: Reason
    detail: str


class ReadItem(_Message, frozen=True):
    identifier: str
    unoffered: bool = False
    """From another encoder, which was offered nothing and would rather compute the item than wait for it."""


class Item(_Message, frozen=True):
    """The embeddings' bytes follow."""

    rows: Count
    width: Count
    dtype: Name


class ReadPages(_Message, frozen=True):
    reader: Name
    """The same on all ranks of a decode engine."""
    lease: Name
    prompt: Name
    positions: tuple[tuple[Index, ...], ...]
    """For each cache group, which of the request's blocks. Block ids stay on their own engine."""
    heads: tuple[tuple[Index, Index], ...]
    """For each layer, the first head and the one after the last."""


class Pages(_Message, frozen=True):
    """The pages' bytes follow, layer by layer."""

    size: Annotated[int, Meta(ge=0)]


class Loan(_Message, frozen=True):
    """The bytes after the next message are the sender's own memory, not a copy. They count only after Unchanged."""


class Received(_Message, frozen=True):
    """The consumer has the last byte of a loan."""


class Unchanged(_Message, frozen=True):
    """The producer kept that memory as it was until it heard Received."""


class Renew(_Message, frozen=True):
    lease: Name


class Release(_Message, frozen=True):
    lease: Name


Message = (
    Hello | Welcome | Refusal | ReadItem | Item | ReadPages | Pages | Loan | Received | Unchanged | Renew | Release
)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes | bytearray) -> Message:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TransferError(Reason.BAD_MESSAGE, str(error)) from error
