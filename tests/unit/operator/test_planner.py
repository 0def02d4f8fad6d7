"""Whole rollouts between pools of one pod each, on a node with just enough accelerators for the larger spec."""

import itertools
from dataclasses import dataclass

import pytest

from epd_operator.controller.rollout.planner import PoolState, next_steps

ROLES = ("encoder", "prefill", "decode")
SPECS = [
    {role: size for role, size in zip(ROLES, sizes, strict=True) if size}
    for sizes in itertools.product((0, 1, 2), (0, 1, 2), (1, 2))
]


@dataclass
class Pod:
    size: int
    is_new: bool = False
    is_placed: bool = True
    is_ready: bool = True
    has_served: bool = True


def roll(old, new, spare=0, never_ready=()):
    """Yields the pods after each step, until nothing more happens."""
    room = max(sum(old.values()), sum(new.values())) + spare
    pods = {role: Pod(size) for role, size in old.items()}

    def pool_state(role):
        if not (pod := pods.get(role)):
            return PoolState(role, "add")
        return PoolState(
            role,
            "remove" if role not in new else None if pod.is_new else "update",
            ready=int(pod.is_ready),
            is_proven=pod.is_ready,
            has_served=pod.has_served,
            growth=new.get(role, pod.size) - pod.size,
            is_starved=not pod.is_placed,
        )

    while True:
        for role in (going := next_steps([pool_state(role) for role in ROLES if role in pods or role in new])):
            earlier = pods.pop(role, None)
            if role in new:
                pods[role] = Pod(new[role], True, False, False, bool(earlier))
        for pod in pods.values():
            pod.is_placed |= pod.size + sum(each.size for each in pods.values() if each.is_placed) <= room
        yield pods
        loading = [pod for role, pod in pods.items() if pod.is_placed and not pod.is_ready and role not in never_ready]
        if not going and not loading:
            return
        if not going:
            loading[0].is_ready = loading[0].has_served = True


def whole_engines(pods):
    return sum(pod.is_ready for role, pod in pods.items() if role != "encoder")


@pytest.mark.parametrize("spare", [0, 6])
def test_every_rollout_finishes_and_two_whole_engines_are_never_down_together(spare):
    for old, new in itertools.product(SPECS, repeat=2):
        for pods in roll(old, new, spare):
            assert whole_engines(pods) or "prefill" not in old or "prefill" not in new, (old, new)
        if "prefill" in pods.keys() - new.keys():
            # Decode's larger pod needs the room of the last engine that runs. Only a person may give that up.
            assert (spare, whole_engines(pods), new["decode"] > old["decode"]) == (0, 1, True), (old, new)
            continue
        assert {role: pod.size for role, pod in pods.items() if pod.is_ready and pod.is_new} == new, (old, new)
        assert pods.keys() == new.keys()


def test_a_spec_whose_pods_never_start_costs_one_pool_and_leaves_a_whole_engine():
    for old, new in itertools.product(SPECS, repeat=2):
        *_, pods = roll(old, new, spare=6, never_ready=ROLES)
        assert sum(role in old and not pod.is_ready for role, pod in pods.items()) <= 1, (old, new)
        assert whole_engines(pods) or "prefill" not in old, (old, new)


@pytest.mark.parametrize(
    "pools", [({"decode": 1}, {"prefill": 1, "decode": 1}), ({"prefill": 1, "decode": 1}, {"decode": 1})]
)
def test_a_prefill_pool_that_comes_or_goes_stands_in_for_a_lone_decode_pod(pools):
    assert all(whole_engines(pods) for pods in roll(*pools))


def test_the_last_engine_is_not_removed_for_a_pod_that_may_fit_nowhere():
    serving = PoolState("prefill", "remove", ready=3, is_proven=True, has_served=True)
    assert next_steps([serving, PoolState("decode", has_served=True, is_starved=True)]) == set()


def test_a_pool_scaled_to_zero_is_not_waited_for():
    empty = PoolState("prefill", replicas=0, is_proven=True, has_served=True)
    assert next_steps([empty, PoolState("decode", "update", ready=1, is_proven=True, has_served=True)]) == {"decode"}


def test_a_pool_that_is_down_by_chance_does_not_take_a_spec_that_another_is_stuck_on():
    stuck = PoolState("encoder", has_served=True)
    restarting = PoolState("decode", "update", ready=0, is_proven=True, has_served=True, is_replacing_pods=True)
    assert next_steps([stuck, restarting]) == set()


def test_a_fault_in_a_pool_that_was_rolled_out_holds_up_no_other():
    sick = PoolState("encoder", ready=0, is_proven=True, has_served=True)
    assert next_steps([sick, PoolState("decode", "update", ready=1, is_proven=True, has_served=True)]) == {"decode"}
