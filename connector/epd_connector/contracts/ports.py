"""Which rank listens on which port. Consumers pull, so only encoders and prefill engines listen."""

from typing import NamedTuple


class RankPorts(NamedTuple):
    dp_rank: int
    tp_rank: int
    control: int
    data: int


def rank_ports(base: int, *, dp_rank: int, tp_rank: int, tp_size: int) -> RankPorts:
    """Each rank has two ports in a row: ZeroMQ for leases, then TCP for bytes."""
    control = base + 2 * (dp_rank * tp_size + tp_rank)
    return RankPorts(dp_rank, tp_rank, control, control + 1)


def encoder_rank_ports(base: int, *, dp_rank: int) -> RankPorts:
    """Every TP rank of an encoder has the whole output, so the first one serves it."""
    return rank_ports(base, dp_rank=dp_rank, tp_rank=0, tp_size=1)


def encoder_ports(base: int, *, dp_size: int) -> list[RankPorts]:
    return [encoder_rank_ports(base, dp_rank=dp_rank) for dp_rank in range(dp_size)]


def prefill_ports(base: int, *, dp_size: int, tp_size: int) -> list[RankPorts]:
    """Every rank of a prefill engine serves its own pages."""
    return [
        rank_ports(base, dp_rank=dp_rank, tp_rank=tp_rank, tp_size=tp_size)
        for dp_rank in range(dp_size)
        for tp_rank in range(tp_size)
    ]
