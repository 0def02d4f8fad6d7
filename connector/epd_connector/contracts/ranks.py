"""This module says what each rank of an engine takes of its pod: host memory and ports.

The operator plans pods from the same numbers that the connectors use. Consumers pull, so only encoders and prefill
engines listen.
"""

from typing import NamedTuple

DEFAULT_BUFFER_SIZE = 1 << 30
DEFAULT_CONTROL_TIMEOUT = 30
"""These two are defaults of the connectors' settings that the router also needs, without loading pydantic."""

CHUNK_SIZE = 8 << 20
MAX_STAGING_BUFFERS = 8
"""A rank has at most this many staging buffers, of two chunks each, however large `buffer_size` is."""
MAX_TRANSFERS_PER_ENGINE = MAX_STAGING_BUFFERS // 2
"""A rank runs at most this many transfers with one other engine, so that a frozen one holds up only its own."""
SMALLEST_STRIPE = 16 << 20
"""KV cache is striped over as many of those as get this much each."""
MAX_SPARE_BYTES = 128 << 20
BEYOND_THE_BUFFER = MAX_SPARE_BYTES + (32 << 20)
"""What a rank of the encoder connector may take besides its buffer: pages kept for reuse, staging, and threads."""


class RankPorts(NamedTuple):
    """One producing rank listens on these two ports."""

    dp_rank: int
    tp_rank: int
    control: int
    data: int


def rank_ports(base: int, *, dp_rank: int, tp_rank: int, tp_size: int) -> RankPorts:
    """Return a rank's two consecutive ports: ZeroMQ for leases, then TCP for data."""
    control = base + 2 * (dp_rank * tp_size + tp_rank)
    return RankPorts(dp_rank, tp_rank, control, control + 1)


def encoder_rank_ports(base: int, *, dp_rank: int) -> RankPorts:
    """Return the ports of an encoder's first TP rank, which alone serves, as every rank has the whole output."""
    return rank_ports(base, dp_rank=dp_rank, tp_rank=0, tp_size=1)


def encoder_ports(base: int, *, dp_size: int) -> list[RankPorts]:
    return [encoder_rank_ports(base, dp_rank=dp_rank) for dp_rank in range(dp_size)]


def prefill_ports(base: int, *, dp_size: int, tp_size: int) -> list[RankPorts]:
    """Return the ports of every rank of a prefill engine, as each serves its own pages."""
    return [
        rank_ports(base, dp_rank=dp_rank, tp_rank=tp_rank, tp_size=tp_size)
        for dp_rank in range(dp_size)
        for tp_rank in range(tp_size)
    ]


def can_join(prefill_tp: int, decode_tp: int) -> bool:
    """Say whether KV cache can move between two tensor-parallel sizes, which needs one to divide the other."""
    return max(prefill_tp, decode_tp) % min(prefill_tp, decode_tp) == 0
