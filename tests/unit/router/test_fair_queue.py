"""The order of the queue, on a clock that the tests set."""

import random
from collections import Counter

import pytest

from epd_router.flowcontrol.fair_queue import FairQueue, Ticket


def filled(*tickets):
    queue = FairQueue()
    for ticket in tickets:
        queue.add(ticket, 0)
    return queue


def release(queue, now=0):
    queue.release(ticket := queue.head(), now)
    return ticket


def test_a_higher_priority_goes_first_and_requests_that_are_alike_go_in_order():
    tickets = [Ticket("batch", -1, 10), Ticket("batch", -1, 9), Ticket("chat", 0, 9000), Ticket("chat", 0, 8000)]
    queue = filled(*tickets)
    assert [release(queue) for _ in tickets] == tickets[2:] + tickets[:2]
    assert queue.head() is None


@pytest.mark.parametrize("seed", range(3))
def test_tenants_share_tokens_equally_whatever_they_send(seed):
    generator = random.Random(seed)
    queue = filled(
        *(Ticket("many", 0, generator.randint(100, 900)) for _ in range(3000)),
        *(Ticket("large", 0, generator.randint(2000, 30_000)) for _ in range(100)),
    )
    served = Counter()
    while served.total() < 1_000_000:
        ticket = release(queue)
        served[ticket.tenant] += ticket.tokens
    assert served["many"] == pytest.approx(served["large"], abs=30_000)


def test_a_small_request_passes_large_ones_and_an_endless_flow_of_small_ones_starves_none():
    queue = filled(*(Ticket("a", 0, 12_000) for _ in range(50)))
    release(queue)
    queue.add(small := Ticket("a", 0, 100), 0)
    assert queue.head() is small
    sizes = Counter()
    for _ in range(1000):
        queue.add(Ticket("a", 0, 100), 0)
        sizes[release(queue).tokens] += 1
    assert 6 <= sizes[12_000] <= 9


def test_a_tenant_that_was_idle_for_long_does_not_shut_out_the_other():
    queue = filled(*(Ticket("early", 0, 10_000) for _ in range(600)))
    for _ in range(500):
        release(queue)
    for _ in range(100):
        queue.add(Ticket("late", 0, 10_000), 0)
    assert sum(release(queue).tenant == "early" for _ in range(60)) > 20


def test_the_estimated_wait_is_what_a_request_then_waits():
    queue, now = filled(*(Ticket(tenant, 0, 1000) for tenant in "ab" for _ in range(300))), 0
    for _ in range(100):
        release(queue, now := now + 50)
    new, other = Ticket("a", 0, 1000), Ticket("c", 0, 1000)
    estimate, start = queue.time_to_empty(0, "a", now), now
    assert [queue.is_late(new, share * estimate, now) for share in (0.4, 1.1)] == [True, False]
    assert not queue.is_late(other, 1, now) and not queue.is_late(Ticket("a", 0, 10), 1, now)
    queue.add(new, now)
    while release(queue, now := now + 50) is not new:
        pass
    assert estimate == pytest.approx(now - start, rel=0.05)


def test_an_old_stall_refuses_nobody_later():
    release(queue := filled(Ticket("a", 0, 300)), 4000)
    for _ in range(5):
        ticket = Ticket("a", 0, 300)
        assert not queue.is_late(ticket, 250, 3_600_000)
        queue.add(ticket, 3_600_000)


def test_a_request_that_leaves_is_not_charged_and_holds_up_nobody():
    queue = filled(gone := Ticket("a", 0, 100), stays := Ticket("b", 0, 5000))
    queue.discard(gone)
    queue.discard(gone)
    assert (queue.head(), queue.waiting(0, "a"), queue.turn_of(stays, 0).behind) == (stays, 0, 0)
