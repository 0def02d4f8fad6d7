import itertools

import pytest

from epd_connector.contracts.failures import TransferError
from epd_connector.kv.sharding import head_slices


def heads_on(rank, tp, total):
    """As vLLM deals them."""
    first = rank * total // tp
    return list(range(first, first + max(1, total // tp)))


@pytest.mark.parametrize("total", [1, 2, 4, 8, 32])
def test_every_decode_rank_gets_exactly_its_heads(total):
    for prefill_tp, decode_tp in itertools.product([1, 2, 4, 8, 16], repeat=2):
        for rank in range(decode_tp):
            wanted, got = heads_on(rank, decode_tp, total), {}
            for piece in head_slices(rank, decode_tp, prefill_tp, len(wanted), len(heads_on(0, prefill_tp, total))):
                theirs = heads_on(piece.source, prefill_tp, total)
                got |= {mine: theirs[head] for mine, head in zip(piece.mine, piece.theirs, strict=True)}
            assert got == dict(enumerate(wanted)), (prefill_tp, decode_tp, rank)


def test_sizes_that_do_not_divide_are_refused():
    with pytest.raises(TransferError, match="neither of the TP sizes 2 and 3"):
        head_slices(0, 3, 2, 2, 3)
