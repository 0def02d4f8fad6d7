"""New pods that do not stay up, under Kubernetes' own controllers and the default minReady, with no rollback."""

import json
from functools import partial

import pytest

from rig.groups import DECODE, leader_worker_sets
from rig.tenant import running
from rig.wait import until

pytestmark = pytest.mark.full

FOUR = {"decode": {"replicas": 4}}
BAD = {"engine": {"image": "bad:1"}}


@pytest.fixture(autouse=True)
def no_rollback(namespace):
    namespace.apply = partial(namespace.apply, rollout={"autoRollback": False})


def pods(namespace, role="decode"):
    return {pod["metadata"]["name"]: pod for pod in namespace.list("pods", f"epd.dev/role={role}")}


def next_pod(namespace, known, role="decode"):
    return min(until(lambda: pods(namespace, role).keys() - known, f"a new {role} pod"))


def report(namespace, pod, *, restarts=0, **since):
    container = {"name": "main", "image": "a", "imageID": "", "ready": True, "restartCount": restarts}
    namespace.patch(
        f"pod/{pod}", {"status": running(**since) | {"containerStatuses": [container]}}, "--subresource=status"
    )


def counts(namespace, role, **expected):
    """Waits until the Deployment's controller has seen its spec, and counts so."""

    def has_them():
        live = namespace.get(f"deploy/qwen-{role}")
        wanted = {"observedGeneration": live["metadata"]["generation"], **expected}
        return all(live["status"].get(name, 0) == count for name, count in wanted.items())

    until(has_them, f"{role} to have {expected}")


def crash_and_recover(namespace, pod, role, ready):
    """The pod is ready for two seconds, restarts, and is then ready for an hour. `ready` includes it."""
    report(namespace, pod, seconds=2)
    counts(namespace, role, readyReplicas=ready, availableReplicas=ready - 1)
    report(namespace, pod, ready=False, restarts=1)
    message = namespace.condition("Stalled", reason="RolloutHeld")["message"]
    counts(namespace, role, readyReplicas=ready - 1)
    report(namespace, pod, restarts=1)
    counts(namespace, role, readyReplicas=ready, availableReplicas=ready - 1)
    return message


def test_a_pod_that_crashes_costs_one_of_four_through_further_edits_and_a_revert_recovers(namespace, controller):
    namespace.serving(**FOUR)
    old = set(pods(namespace))
    for image in "bad:1", "bad:2":
        known = set(pods(namespace))
        namespace.apply(**FOUR, engine={"image": image})
        new = next_pod(namespace, known)
        assert f"delete pod --namespace={namespace.name} {new}" in crash_and_recover(namespace, new, "decode", 4)
        good = old & pods(namespace).keys()
        assert len(good) == 3

    with controller.stopped():
        namespace.apply(**FOUR, engine={"image": "bad:2"}, router={"replicas": 1})
    namespace.condition("Stalled", reason="RolloutHeld")
    assert pods(namespace).keys() == good | {new}

    report(namespace, min(good), restarts=1)  # which must not hold the way back
    namespace.apply(**FOUR)
    report(namespace, next_pod(namespace, good | {new}))
    namespace.condition("Ready", status="True")
    assert good < pods(namespace).keys()


def test_the_next_pool_waits_for_pods_that_stay_up_and_deleting_a_restarted_one_tries_again(namespace):
    namespace.serving(encoder={})
    old = set(pods(namespace, "encoder"))
    namespace.apply(encoder={}, **BAD)
    first = next_pod(namespace, old, "encoder")
    crash_and_recover(namespace, first, "encoder", 1)
    assert namespace.revisions()["decode"] == 1

    namespace.kubectl("delete", "pod", first)
    report(namespace, second := next_pod(namespace, {first}, "encoder"), seconds=2)
    until(lambda: "encoder: the new pods must stay ready for 30s" in namespace.condition("Ready")["message"], "a wait")
    assert namespace.revisions()["decode"] == 1

    old = set(pods(namespace))
    report(namespace, second)
    report(namespace, next_pod(namespace, old), restarts=1)  # no old pod is left to protect
    namespace.condition("Ready", status="True")


def test_a_router_that_crashes_does_not_replace_the_good_one(namespace):
    namespace.serving(router={"replicas": 1})
    (good,) = pods(namespace, "router")
    for limit in 5, 6:
        known = set(pods(namespace, "router"))
        namespace.apply(router={"replicas": 1, "limits": {"maxInFlight": limit}})
        crash_and_recover(namespace, new := next_pod(namespace, known, "router"), "router", 2)
        assert pods(namespace, "router").keys() == {good, new}


def test_a_first_start_and_more_replicas_are_ready_at_once_and_min_ready_restarts_nothing(namespace):
    rollout = {"minReady": "2h"}
    namespace.serving(decode={"rollout": rollout})
    namespace.apply(decode={"rollout": rollout, "replicas": 2})
    namespace.report_pods("decode", count=2)
    namespace.condition("Ready", status="True")

    before = pods(namespace).keys(), pods(namespace, "router").keys()
    namespace.applied(decode={"rollout": {"minReady": "1.5s"}, "replicas": 2})
    counts(namespace, "decode", availableReplicas=2)
    assert [each["spec"]["minReadySeconds"] for each in namespace.list("deployments")] == [2, 2]
    assert (pods(namespace).keys(), pods(namespace, "router").keys()) == before


@pytest.mark.parametrize(("rollout", "first"), [({}, 2), ({"maxSurge": 1}, 3)])
def test_groups_are_released_one_by_one_and_one_that_is_made_anew_holds_the_rest(namespace, rollout, first):
    decode = {"replicas": 3, "parallelism": {"tensor": 2, "nodes": 2}, "rollout": rollout}

    def noted():
        return json.loads(namespace.get(DECODE)["metadata"]["annotations"].get("epd.dev/new-leaders", "{}"))

    with leader_worker_sets(namespace) as groups:
        namespace.applied(decode=decode)
        for index in range(3):
            groups.start(index, seconds=0)
        namespace.start("router")
        namespace.condition("Ready", status="True")
        for index in range(3):
            groups.stay_ready(index)  # or the revert would wait out their minReady

        namespace.applied(decode=decode, **BAD)
        groups.start(first, seconds=2)
        until(noted, "the new group to be seen")
        assert groups.partition == first
        groups.start(first)
        message = namespace.condition("Stalled", reason="RolloutHeld")["message"]
        assert groups.partition == first

        namespace.kubectl(*message.partition("try again with kubectl ")[2].split())
        until(lambda: groups.partition == first - 1, "the next group's turn")
        groups.start(first - 1, seconds=2)
        until(lambda: len(noted()) == 2, "the second group to be seen")
        assert groups.partition == first - 1

        namespace.applied(decode=decode)
        for index in first, first - 1:
            until(lambda index=index: groups.partition == index, f"the turn of group {index} to be reverted")
            groups.start(index)
        until(lambda: groups.partition == 0, "the partition to be lifted")
