"""When what a pair of pods has shown amounts to a failure."""

import random

import pytest

from epd_router.monitors.pair import BRIEF_HOLD, LONG_HOLD, Pair


@pytest.fixture
def pair():
    pair = Pair(None, None)
    pair.crossed()
    return pair


def fail_each_second(pair, reason, start, count=12):
    for now in range(start, start + count):
        pair.request_failed(reason, now)
    return now


def test_requests_that_fail_in_one_moment_are_a_blip(pair):
    for _ in range(100):
        pair.request_failed("peer_lost", 0)
    assert (pair.failure(1), pair.in_doubt) == (None, True)


def test_a_canary_confirms_failures_in_a_row_and_one_transfer_ends_them(pair):
    pair.request_failed("timeout", 0)
    pair.canary_failed("peer_lost")
    assert pair.failure(1) is None
    pair.canary_failed("peer_lost")
    pair.canary_failed("timeout")
    assert pair.failure(2) == "peer_lost"
    pair.crossed()
    assert pair.failure(3) is None


@pytest.mark.parametrize("reason", ["buffer_full", "timeout"])
@pytest.mark.parametrize(("share", "changes"), [(0.05, []), (0.5, [True]), (0.9, [True])])
def test_steady_recomputation_fails_without_flapping_while_canaries_pass(pair, reason, share, changes):
    chance, seen = random.Random(1), [False]
    for tick in range(20_000):
        if chance.random() < share:
            pair.request_failed(reason, tick / 10)
        else:
            pair.request_passed()
        pair.crossed()
        if bool(pair.failure(tick / 10)) != seen[-1]:
            seen.append(not seen[-1])
    assert seen[1:] == changes


@pytest.mark.parametrize(("reason", "hold"), [("peer_lost", BRIEF_HOLD), ("too_large", LONG_HOLD)])
def test_a_strain_outlasts_the_traffic_only_where_a_canary_says_nothing(pair, reason, hold):
    last = fail_each_second(pair, reason, 0)
    pair.crossed()
    assert (pair.failure(last + hold - 1), pair.failure(last + hold)) == (reason, None)


@pytest.mark.parametrize("canary_fails", [False, True])
def test_a_strain_that_comes_back_unseen_by_canaries_is_held_longer(pair, canary_fails):
    last = fail_each_second(pair, "timeout", 0)
    pair.crossed()
    assert pair.failure(last + BRIEF_HOLD) is None
    last = fail_each_second(pair, "timeout", 100)
    if canary_fails:
        pair.canary_failed("timeout")
    pair.crossed()
    assert pair.failure(last + BRIEF_HOLD) == (None if canary_fails else "timeout")
