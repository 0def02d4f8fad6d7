import json
from datetime import UTC, datetime, timedelta

import pytest

from epd_connector.contracts.routes import Verification
from epd_operator.controller.conditions import Condition
from epd_operator.controller.observe.pods import first_fault
from epd_operator.controller.observe.revision import PoolRevision, revision_of, with_revision
from epd_operator.controller.observe.transfers import condition_from
from epd_operator.controller.observe.workloads import Workload
from epd_operator.controller.rollout.executor import Pending
from epd_operator.controller.status import build_status, conditions, is_paused
from epd_operator.kube.objects import is_draining
from epd_operator.validation.validate import Validation

DONE = {"observedGeneration": 2, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2}
QUOTA = [{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}]
NOW = datetime(2002, 1, 1, 1, tzinfo=UTC)
VERIFIED = Condition(True, "Verified", "")


def workload(wanted=2, pods=(), **seen):
    return Workload(
        {"kind": "Deployment", "metadata": {"generation": 2}, "spec": {"replicas": wanted}, "status": DONE | seen}, pods
    )


def conditions_of(decode, transfers=VERIFIED):
    workloads = {"decode": decode, "router": workload()}
    return conditions(Validation(None, [], []), workloads, Pending(), None, transfers, paused=False)


def pod(field="containerStatuses", **container):
    status = {"name": "vllm", "image": "a:1", "ready": False, "restartCount": 0} | container
    return {"metadata": {"name": "p"}, "status": {field: [status]}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def ended(status, reason="Error"):
    return {"terminated": {"exitCode": status, "reason": reason, "message": "HF_TOKEN=hf_secret"}}


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (workload(observedGeneration=1), "the rollout has not begun"),
        (workload(updatedReplicas=1), "rolling out, 1 of 2 pods updated"),
        (workload(replicas=3), "rolling out, 2 of 2 pods updated"),
        (workload(readyReplicas=1), "1 of 2 pods ready"),
        (workload(0, replicas=0, updatedReplicas=0, readyReplicas=0), "scaled to zero"),
        (
            workload(replicas=0, updatedReplicas=0, readyReplicas=0, conditions=QUOTA),
            "0 of 2 pods ready: cannot make pods: exceeded quota",
        ),
    ],
)
def test_ready_says_what_it_waits_for(decode, message):
    assert conditions_of(decode)["Ready"] == (False, "PodsNotReady", f"decode: {message}")


@pytest.mark.parametrize(
    ("reason", "words", "phases"),
    [
        (
            "ImagePullFailed",
            "pod p cannot pull the image a:1: not found",
            [
                pod(state=waiting("ErrImagePull", "not found")),
                pod(state=waiting("ImagePullBackOff", 'Back-off pulling image "a:1": ErrImagePull: not found')),
                pod("initContainerStatuses", state=waiting("ErrImagePull", "not found")),
            ],
        ),
        (
            "OutOfMemory",
            "pod p ran out of memory in vllm",
            [pod(state=ended(137, "OOMKilled")), pod(state={"running": {}}, lastState=ended(137, "OOMKilled"))],
        ),
        (
            "CrashLoop",
            "vllm exited with status 1;",
            [pod(state=ended(1)), pod(state=waiting("CrashLoopBackOff"), lastState=ended(1), restartCount=4)],
        ),
        ("CrashLoop", "startupTimeout", [pod(state=ended(137))]),
        ("ContainerRefused", "no secret hf", [pod(state=waiting("CreateContainerConfigError", "no secret hf"))]),
    ],
)
def test_a_fault_names_its_pod_in_the_same_words_through_every_phase_and_quotes_no_log(reason, words, phases):
    (degraded,) = {conditions_of(workload(pods=[each], readyReplicas=1))["Degraded"] for each in phases}
    assert degraded[:2] == (True, reason)
    assert words in degraded.message
    assert "hf_secret" not in degraded.message


def test_a_pod_that_loads_or_waits_for_its_predecessors_place_is_no_fault():
    unscheduled = {
        "type": "PodScheduled",
        "reason": "Unschedulable",
        "message": "1 Insufficient nvidia.com/gpu. preemption: no",
    }
    pending = {"metadata": {"name": "p"}, "status": {"conditions": [unscheduled]}}
    loading = [pod("initContainerStatuses", state=ended(0, "Completed")), pod(state={"running": {}})]

    assert first_fault([*loading, pending], NOW, room_is_coming=True) is None
    fault = first_fault([*loading, pending], NOW, room_is_coming=False)
    assert fault == ("Unschedulable", "pod p is unschedulable: 1 Insufficient nvidia.com/gpu")
    assert fault.wants_accelerators


def test_a_pod_that_stays_without_its_volumes_is_a_fault():
    def fault(since):
        sandbox = {"type": "PodReadyToStartContainers", "status": "False", "lastTransitionTime": since}
        stuck = {"metadata": {"name": "p", "namespace": "n"}, "status": {"conditions": [sandbox]}}
        return first_fault([stuck], NOW, room_is_coming=False)

    assert fault("2002-01-01T00:59:30Z") is None
    assert fault("2002-01-01T00:50:00Z").message.endswith("kubectl describe pod --namespace=n p")


def test_a_rollout_past_its_deadline_is_stalled():
    overdue = [{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]
    found = conditions_of(workload(readyReplicas=1, conditions=overdue))
    assert [found[kind][:2] for kind in ("Stalled", "Progressing")] == [
        (True, "ProgressDeadlineExceeded"),
        (False, "Blocked"),
    ]


def test_a_revert_is_not_stalled_by_the_deadline_that_the_bad_spec_missed():
    def is_stalled(missed_in):
        condition = {
            "type": "Progressing",
            "reason": "ProgressDeadlineExceeded",
            "lastUpdateTime": f"{missed_in}-01-01T00:00:00Z",
        }
        decode = workload(readyReplicas=1, conditions=[condition])
        revision = PoolRevision(2, datetime(2002, 1, 1, tzinfo=UTC), {}, "", "", {})
        return "Stalled" in conditions_of(Workload(with_revision(decode.live, revision)))

    assert [is_stalled(2001), is_stalled(2003)] == [False, True]


def test_a_group_that_never_becomes_ready_is_stalled_in_the_time_that_a_deployment_would_be():
    probe = {"periodSeconds": 2, "failureThreshold": 900}
    leader = {"spec": {"terminationGracePeriodSeconds": 140, "containers": [{"name": "vllm", "startupProbe": probe}]}}
    revision = PoolRevision(1, NOW, {}, "", "", {"leaderTemplate": leader, "workerTemplate": {}})
    group = with_revision(workload(1, replicas=1, readyReplicas=0).live | {"kind": "LeaderWorkerSet"}, revision)
    assert [Workload(group, now=NOW + timedelta(seconds=later)).is_overdue for later in (2500, 2600)] == [False, True]


def test_only_a_pod_within_its_grace_period_is_about_to_make_room():
    ending = {"metadata": {"deletionTimestamp": "2002-01-01T00:00:00Z"}}
    assert [is_draining(ending, datetime(year, 1, 1, tzinfo=UTC)) for year in (2001, 2003)] == [True, False]


def test_a_resource_that_a_webhook_adds_to_pods_is_not_taken_for_an_accelerator():
    def sized(**limits):
        return {
            "spec": {
                "containers": [{"resources": {"limits": {f"a.com/{name}": count for name, count in limits.items()}}}]
            }
        }

    running = sized(gpu=2, eni=1) | {"metadata": {}, "status": {"phase": "Running"}}
    rolling = workload(pods=[running], updatedReplicas=1)
    rolling.live["spec"]["template"] = sized(gpu=2)
    assert [rolling.growth_to(sized(gpu=count)) for count in (1, 2, 4)] == [-1, 0, 2]


def test_a_record_of_the_first_format_is_read_and_its_spec_is_not_checked_again():
    spec = {"model": {"name": "a/b"}, "decode": {"args": ["--port=1"]}}
    text = json.dumps(
        {
            "revision": 3,
            "since": "2026-01-01T00:00:00Z",
            "spec": spec,
            "defaultImage": "i:1",
            "keyId": "k",
            "template": {},
        }
    )
    revision = revision_of({"metadata": {"annotations": {"epd.dev/record": text}}})
    live = {
        "apiVersion": "epd.dev/v1alpha1",
        "kind": "EPDCluster",
        "metadata": {"name": "a", "namespace": "b", "uid": "c"},
    }
    assert (revision.number, revision.runtime_image, revision.cluster(live).spec.model.name) == (3, "i:1", "a/b")


@pytest.mark.parametrize(("value", "pauses"), [("true", True), ("True", True), ("false", False), ("yes", False)])
def test_only_a_spelling_of_true_pauses(value, pauses):
    assert is_paused({"metadata": {"annotations": {"epd.dev/paused": value}}}) == pauses


def test_failing_transfers_degrade_a_cluster_that_stays_ready():
    found = conditions_of(workload(), Condition(False, "TransfersFailing", "a to b"))
    assert (found["Ready"].holds, found["Degraded"]) == (True, (True, "TransfersFailing", "a to b"))


def said(state, pods=("d", "p")):
    return Verification(state, state, list(pods))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"a": said("verified"), "b": said("verified")}, (True, "Verified")),
        ({"a": said("verified"), "b": said("pending")}, (True, "Verified")),
        ({}, (None, "Pending")),
        ({"a": said("verified", ["d", "old"])}, (None, "Pending")),
        ({"a": said("unverifiable")}, (None, "Unverifiable")),
        ({"a": said("pending"), "b": None}, (None, "RouterUnreachable")),
        ({"a": said("verified"), "b": said("failing")}, (False, "TransfersFailing")),
        ({"a": None, "b": said("failing", ["d"])}, (False, "TransfersFailing")),
    ],
)
def test_transfers_are_verified_only_if_a_router_says_so_of_the_present_pods_and_none_objects(answers, expected):
    assert condition_from(["a", "b"], ["d", "p"], answers)[:2] == expected


def test_a_conditions_time_moves_only_when_its_status_does():
    cluster = {"metadata": {"name": "qwen", "namespace": "default", "generation": 1}}

    def since(condition, year):
        cluster["status"] = build_status(
            cluster, {"Ready": condition}, {}, datetime(year, 1, 1, tzinfo=UTC), acted_on=1
        )
        return cluster["status"]["conditions"][0]["lastTransitionTime"]

    assert since(Condition(False, "A", "a"), 2001) == since(Condition(False, "B", "b"), 2002) == "2001-01-01T00:00:00Z"
    assert since(Condition(True, "C", "c"), 2003) == "2003-01-01T00:00:00Z"
