from datetime import UTC, datetime

import pytest

from epd_operator.controller.status import Verdict, build_status, readiness

DONE = {"observedGeneration": 2, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2}
QUOTA = [{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}]


def deployment(wanted=2, **seen):
    return {"metadata": {"generation": 2}, "spec": {"replicas": wanted}, "status": DONE | seen}


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (deployment(observedGeneration=1), "the rollout has not begun"),
        (deployment(updatedReplicas=1), "rolling out, 1 of 2 pods updated"),
        (deployment(replicas=3), "rolling out, 2 of 2 pods updated"),
        (deployment(readyReplicas=1), "1 of 2 pods ready"),
        (deployment(0, replicas=0, updatedReplicas=0, readyReplicas=0), "scaled to zero"),
        (deployment(updatedReplicas=0, conditions=QUOTA), "cannot make pods: exceeded quota"),
    ],
)
def test_ready_says_what_it_waits_for(decode, message):
    assert readiness({"decode": decode, "router": deployment()}) == (False, "PodsNotReady", f"decode: {message}")


def test_a_conditions_time_moves_only_when_its_status_does():
    cluster = {"metadata": {"name": "qwen", "namespace": "default", "generation": 1}}

    def since(verdict, year):
        cluster["status"] = build_status(cluster, {"Ready": verdict}, {}, datetime(year, 1, 1, tzinfo=UTC))
        return cluster["status"]["conditions"][0]["lastTransitionTime"]

    assert since(Verdict(False, "A", "a"), 2001) == since(Verdict(False, "B", "b"), 2002) == "2001-01-01T00:00:00Z"
    assert since(Verdict(True, "C", "c"), 2003) == "2003-01-01T00:00:00Z"
