import itertools
import random

import pytest

from epd_operator.api.engines import Autoscaling
from epd_operator.controller.autoscaling.planner import HORIZON, LONGEST_LOAD, PATIENCE, History, decide
from rig import day

WINDOW = 300


class Pool:
    """Asks for a decision every 2 s. Pods become ready only when a test says so."""

    def __init__(self, replicas, **policy):
        self.set_policy(**policy)
        self.replicas = self.ready = replicas
        self.history, self.now = History(), 0.0

    def set_policy(self, **policy):
        self.policy = Autoscaling.model_validate({"minReplicas": 0, "maxReplicas": 16, "targetInFlight": 10, **policy})

    def has(self, work, seconds=2, is_complete=True):
        for _ in range(int(seconds / 2)):
            self.now += 2
            figures = {"replicas": self.replicas, "ready": self.ready, "work": work, "is_complete": is_complete}
            self.replicas, self.history = decide(self.policy, self.history, self.now, **figures)
            self.ready = min(self.ready, self.replicas)
        return self.replicas


@pytest.mark.parametrize("is_complete", [True, False])
def test_any_work_starts_an_empty_pool_at_once(is_complete):
    pool = Pool(0)
    assert pool.has(0, 60, is_complete) == 0
    assert pool.has(1e-6, is_complete=is_complete) == 1


@pytest.mark.parametrize("is_complete", [True, False])
def test_lasting_work_adds_pods_and_a_spike_does_not(is_complete):
    pool = Pool(4)
    assert pool.has(500, PATIENCE - 2, is_complete) == pool.has(40, 2, is_complete) == 4
    assert pool.has(55, PATIENCE + 2, is_complete) == 6


def test_work_near_the_target_changes_nothing():
    pool = Pool(4)
    assert {pool.has(work, 2 * WINDOW) for work in (44, 23, 44, 23)} == {4}


def test_the_bounds_hold_at_once_whatever_is_known():
    assert Pool(0, minReplicas=2).has(0, is_complete=False) == 2
    assert Pool(9, maxReplicas=3).has(1000, is_complete=False) == 3
    assert Pool(2, maxReplicas=3).has(1000, 60) == 3
    assert Pool(5, minReplicas=2).has(0, 2 * WINDOW) == 2


def test_a_new_leader_waits_a_whole_window():
    pool = Pool(4)
    assert pool.has(0, WINDOW) == 4
    assert pool.has(0) == 0


def test_a_pool_shrinks_to_the_most_that_the_window_needed():
    pool = Pool(6)
    pool.has(5, 100)
    pool.has(22)
    assert pool.has(5, WINDOW - 2) == 3
    assert pool.has(5) == 1


def test_the_last_pod_goes_only_after_a_window_without_any_work():
    pool = Pool(1)
    for _ in range(3):
        pool.has(0.001)
        assert pool.has(0, WINDOW - 2) == 1
    assert pool.has(0) == 0


def test_a_missing_figure_restarts_the_window():
    pool = Pool(4)
    pool.has(0, WINDOW - 10)
    assert pool.has(0, 2 * WINDOW, is_complete=False) == pool.has(0, WINDOW - 2) == 4
    assert pool.has(0) == 0


def test_time_without_decisions_is_not_taken_for_idleness():
    pool = Pool(4)
    pool.has(40)
    pool.now += 2 * WINDOW
    assert pool.has(0, WINDOW) == 4


@pytest.mark.parametrize(("ready", "most"), [(0, 1), (1, 2), (3, 6)])
def test_the_queue_behind_loading_pods_at_most_doubles_the_pool(ready, most):
    pool = Pool(ready)
    assert max(pool.has(work) for work in range(10, 2000, 10)) == most


def test_a_backlog_that_is_being_worked_off_adds_no_pods_and_one_that_stays_does():
    pool = Pool(0)
    pool.has(300, 120)
    pool.ready = 1
    assert {pool.has(work) for work in range(300, 100, -6)} == {1}
    assert pool.has(100, 3 * HORIZON) == 2


def test_pods_are_kept_while_they_load_and_for_a_window_after():
    pool = Pool(1)
    pool.has(20, 20)
    assert pool.has(0, 2 * WINDOW) == 2
    pool.ready = 2
    assert pool.has(0, WINDOW) == 2
    assert pool.has(0) == 0


def test_a_pod_that_never_becomes_ready_blocks_neither_way_for_ever():
    pool = Pool(4)
    pool.ready = 3
    assert pool.has(100, 20) == 6
    assert pool.has(5, LONGEST_LOAD + WINDOW) == 1


def test_a_short_window_shortens_the_patience():
    assert Pool(1, stabilizationWindow="2s").has(20, 4) == 2


def test_the_history_is_bounded_however_often_it_is_asked():
    policy, history, chance = Pool(0).policy, History(), random.Random(0)
    for step in range(5000):
        work = 500 - step / 10 + chance.random()
        _, history = decide(policy, history, step / 100, replicas=16, ready=16, work=work, is_complete=True)
        assert len(history.needs) <= policy.max_replicas + 1


@pytest.fixture(scope="module", params=[0, 1, 2])
def moments(request):
    return day.simulate(request.param)


def test_a_day_has_no_flapping(moments):
    """Flapping: a pod is added within 15 minutes of a removal, or removed before it has been ready for a window."""
    changes = [(now.time, now.replicas - was.replicas) for was, now in itertools.pairwise(moments)]
    steps = list(itertools.pairwise((time, change > 0) for time, change in changes if change))
    assert min(then - time for (time, up), (then, next_up) in steps if next_up and not up) > 15 * 60
    assert min(then - time for (time, up), (then, next_up) in steps if up and not next_up) > day.START_UP + WINDOW - 2
    assert len(steps) < 36


def test_a_day_s_bursts_are_served_without_the_maximum(moments):
    stretches = [list(its) for is_queue, its in itertools.groupby(moments, lambda one: one.queued > 0) if is_queue]
    assert len(stretches) > 2
    assert max(its[-1].time - its[0].time for its in stretches) < 1.5 * day.START_UP
    assert max(one.replicas for one in moments) <= day.POLICY.max_replicas / 2
    assert moments[-1].replicas == moments[-1].work == 0
