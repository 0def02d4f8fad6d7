"""This module defines what a router tells of its work and its engines' speeds, by which pools are sized and planned."""

from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import astuple

Positive = Annotated[float, Meta(gt=0, lt=1e9)]


class Workload(Struct):
    """These are sums over the requests that came, whether or not they were served. As rates, they are per second."""

    requests: float = 0
    late: float = 0
    """Those under `spec.slo` that the queue refused, or held for long."""
    encode: float = 0
    prefill: float = 0
    """The tokens that no cache had, for the tower and for the language model, weighted for attention."""
    prefill_squared: float = 0
    """Of each request's, since long prompts queue more than many short ones do."""
    output: float = 0
    context: float = 0
    """The tokens of the responses, and those of KV cache that are read to write them."""
    unsplit: float = 0
    """The seconds that requests took which go whole to one engine. Their tokens are not known, and are in no sum."""
    kv: float = 0
    embeddings: float = 0
    """The tokens of each cache that cross the network if a request is split."""

    def plus(self, other: Self, factor: float = 1) -> Self:
        return type(self)(*(one + factor * two for one, two in zip(astuple(self), astuple(other), strict=True)))


class Speeds(Struct, frozen=True):
    """These are the milliseconds that one unit of each kind of work takes on an engine of one pool."""

    call: Positive
    media: Positive
    encode: Positive
    prefill: Positive
    step: Positive
    context: Positive
    kv: Positive
    embeddings: Positive


class Timings(Struct, frozen=True):
    """This is what one router has learned of the engines."""

    speeds: dict[str, Speeds]
    """By role. A pool that has had no call is taken to be like the others."""
    kv_tokens: Annotated[int, Meta(gt=0)]
    max_requests: Annotated[int, Meta(gt=0)]
    """These two bound what one data rank of decode runs at once."""
    calls: int
    """How many it has learned from."""
