"""A pair of pods has one rule for failing and one for clearing."""

import random

import pytest

from epd_router.state.transfer_stats import CLEARS_AFTER, FAILS_AFTER, Canary, Pair


@pytest.fixture
def pair():
    pair = Pair("kv", None, None)
    pair.add(0, is_proof=True)
    return pair


def fail_each_second(pair, reason, start, count=12):
    for now in range(start, start + count):
        pair.add(now, reason)
    return now


def test_requests_that_fail_in_one_moment_only_call_for_a_canary(pair):
    for _ in range(100):
        pair.add(1, "evicted")
    assert (pair.failure(1 + FAILS_AFTER), pair.in_doubt) == (None, True)
    pair.add(10, is_proof=True)
    pair.add(1 + CLEARS_AFTER, "evicted")
    assert pair.failure(1 + CLEARS_AFTER) is None


def test_single_lost_transfers_never_add_up(pair):
    for now in range(10, 1000, 10):
        pair.add(now, "timeout")
        assert pair.failure(now) is None
        pair.add(now + 1, is_proof=True)


def test_a_blocked_link_fails_on_its_third_transfer_however_slow_they_are_and_keeps_its_reason(pair):
    seen = []
    for now, reason in (100, "timeout"), (200, "timeout"), (300, "peer_lost"), (400, "timeout"):
        pair.add(now, reason)
        seen.append(pair.failure(now))
    assert seen == [None, None, "peer_lost", "peer_lost"]


@pytest.mark.parametrize("reason", ["peer_lost", "too_large"])
def test_a_failure_clears_soon_after_bytes_cross_again(pair, reason):
    last = fail_each_second(pair, reason, 0)
    pair.add(last + 1, is_proof=True)
    assert (pair.failure(last + CLEARS_AFTER - 1), pair.failure(last + CLEARS_AFTER)) == (reason, None)


@pytest.mark.parametrize(("canary", "failure"), [(None, "timeout"), (Canary("refused"), None)])
def test_what_a_cache_may_have_served_clears_a_failure_only_if_no_canary_can(pair, canary, failure):
    pair.canary = canary
    pair.add(fail_each_second(pair, "timeout", 0))
    assert pair.failure(10_000) == failure


@pytest.mark.parametrize(
    ("shares", "changes"), [([0.05], []), ([0.5], [True]), ([0.9], [True]), ([1, 0.05], [True, False])]
)
def test_steady_recomputation_fails_without_flapping_while_canaries_pass(pair, shares, changes):
    chance, seen = random.Random(1), [False]
    for tick in range(20_000):
        pair.add(tick / 10, "buffer_full" if chance.random() < shares[tick * len(shares) // 20_000] else None)
        if tick % 100 == 0:  # the operator asks
            pair.add(tick / 10, is_proof=True)
        if bool(pair.failure(tick / 10)) != seen[-1]:
            seen.append(not seen[-1])
    assert seen[1:] == changes
