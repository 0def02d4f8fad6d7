"""This module finds the prefill ranks that have a decode rank's heads, when the two differ in tensor parallelism.

vLLM deals a layer's heads to the ranks in order. With more ranks than heads, neighbours hold copies; MLA's one head is
on every rank. So it is enough to know how many heads a rank has on each side.
"""

from typing import NamedTuple

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.contracts.ranks import can_join


class HeadSlice(NamedTuple):
    """A slice maps a range of one prefill rank's heads to a range of a decode rank's."""

    source: int
    """A prefill rank."""
    theirs: range
    mine: range


def sources(rank: int, decode_tp: int, prefill_tp: int) -> range:
    """Return the prefill ranks that a decode rank may need. It always needs the first."""
    first = rank * prefill_tp // decode_tp
    return range(first, first + max(1, prefill_tp // decode_tp))


def head_slices(rank: int, decode_tp: int, prefill_tp: int, my_heads: int, their_heads: int) -> list[HeadSlice]:
    """Return where a decode rank's heads of one layer come from."""
    if not can_join(prefill_tp, decode_tp):
        raise TransferError(
            Reason.WRONG_LAYOUT, f"neither of the TP sizes {prefill_tp} and {decode_tp} divides the other"
        )
    ranks = sources(rank, decode_tp, prefill_tp)
    if my_heads % their_heads == 0 and len(ranks) % (pieces := my_heads // their_heads) == 0:
        return [
            HeadSlice(source, range(their_heads), range(piece * their_heads, (piece + 1) * their_heads))
            for piece, source in enumerate(ranks[:: len(ranks) // pieces])
        ]
    readers = max(1, decode_tp // prefill_tp)
    if their_heads % my_heads == 0 and readers % (pieces := their_heads // my_heads) == 0:
        first = rank % readers * pieces // readers * my_heads
        return [HeadSlice(ranks[0], range(first, first + my_heads), range(my_heads))]
    raise TransferError(
        Reason.WRONG_LAYOUT,
        f"{their_heads} heads a rank at TP {prefill_tp} cannot be dealt as {my_heads} at TP {decode_tp}",
    )
