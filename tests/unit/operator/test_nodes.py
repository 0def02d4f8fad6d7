"""An engine whose ranks are in several pods."""

import pytest

from epd_operator.validation.validate import validate

HALVES = {"parallelism": {"tensor": 4, "nodes": 2}}
MOONCAKE = {"encoder": {}, "encoderCache": {"connector": "mooncake", "mooncake": {"protocol": "tcp"}}}
NODES = "spec.decode.parallelism.nodes"


def split(**sizes):
    return {"decode": {"parallelism": {"nodes": 2} | sizes}}


def templates(objects, role="decode"):
    group = objects[f"LeaderWorkerSet/qwen-{role}"]["spec"]["leaderWorkerTemplate"]
    return group["leaderTemplate"], group["workerTemplate"]


def engine(template):
    return template["spec"]["containers"][0]


def selects(selector, template):
    return selector.items() <= template["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("spec", "replicas"), [({"decode": HALVES}, None), ({"decode": HALVES | {"replicas": 3}}, 3)], ids=["free", "fixed"]
)
def test_a_group_takes_the_place_of_the_deployment(children, spec, replicas):
    objects, ordinary = children(**spec), children()["Deployment/qwen-decode"]
    workload = objects["LeaderWorkerSet/qwen-decode"]
    assert "Deployment/qwen-decode" not in objects
    assert workload["metadata"] == ordinary["metadata"]
    assert (workload["spec"].get("replicas"), workload["spec"]["leaderWorkerTemplate"]["size"]) == (replicas, 2)
    assert templates(objects)[0]["metadata"] == ordinary["spec"]["template"]["metadata"]


def test_followers_join_their_leader_and_serve_nothing(children):
    tuned = {"spec": {"containers": [{"name": "vllm", "startupProbe": {"failureThreshold": 7}}], "hostname": "h"}}
    pool = HALVES | {"args": ["--api-server-count", "2"], "podTemplate": tuned}
    pods = templates(children(decode=pool))
    leader, follower = map(engine, pods)
    assert set(leader["args"]) - set(follower["args"]) == {
        *("--node-rank=0", "--master-addr=$(VLLM_HOST_IP)", "--api-server-count", "2")
    }
    assert set(follower["args"]) - set(leader["args"]) == {
        *("--node-rank=$(LWS_WORKER_INDEX)", "--master-addr=$(LWS_LEADER_ADDRESS)", "--headless")
    }
    assert leader["startupProbe"]["failureThreshold"] == 7
    assert [field for field in follower if field.endswith("Probe") or field == "ports"] == []
    assert [pod["spec"]["hostname"] for pod in pods] == ["h", "h"]


def test_a_follower_has_time_to_outlast_its_leader(children):
    leader, follower = templates(children(decode=HALVES))
    grace = leader["spec"]["terminationGracePeriodSeconds"]
    pre_stop = engine(follower)["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert f"--leader-wait={grace - pre_stop}" in engine(follower)["command"]
    assert follower["spec"]["terminationGracePeriodSeconds"] > grace


def test_each_pod_asks_for_its_own_share(children, errors):
    for pod in templates(children(decode=HALVES)):
        assert engine(pod)["resources"]["limits"] == {"nvidia.com/gpu": "2"}
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in pod["spec"]["volumes"]
    assert errors(decode=HALVES | {"resources": {"limits": {"memory": "3Gi"}}}) == {}
    (message,) = errors(decode=HALVES | {"resources": {"limits": {"nvidia.com/gpu": 4}}}).values()
    assert "2 in each pod" in message


def test_only_leaders_are_listed_and_under_a_pdb(children):
    objects = children(decode=HALVES)
    budget = objects["PodDisruptionBudget/qwen-decode"]["spec"]["selector"]["matchLabels"]
    for selector in budget, objects["Service/qwen-decode"]["spec"]["selector"]:
        assert [selects(selector, pod) for pod in templates(objects)] == [True, False]


def test_a_groups_pods_reach_each_other_on_any_port_and_decode_only_the_pages(children):
    objects = children(prefill=HALVES)
    pods, decode = templates(objects, "prefill"), objects["Deployment/qwen-decode"]["spec"]["template"]

    def open_to(caller, policy):
        rules = [
            rule
            for rule in policy["ingress"]
            if any(selects(peer["podSelector"]["matchLabels"], caller) for peer in rule["from"])
        ]
        return {each["port"] for rule in rules for each in rule.get("ports", [{"port": "any"}])}

    for name, pod in zip(("prefill", "prefill-follower"), pods, strict=True):
        policy = objects[f"NetworkPolicy/qwen-{name}"]["spec"]
        assert [each for each in pods if selects(policy["podSelector"]["matchLabels"], each)] == [pod]
        assert all("any" in open_to(caller, policy) for caller in pods)
        assert open_to(decode, policy) == set(range(5600, 5608))


def test_the_weights_are_downloaded_as_for_a_pool_of_lone_pods(children):
    model = {"name": "org/qwen", "revision": "0" * 40, "volume": {"claimName": "models"}}
    assert children(model=model, decode=HALVES)["Job/qwen-download"] == children(model=model)["Job/qwen-download"]


@pytest.mark.parametrize(
    ("spec", "path", "cause"),
    [
        (split(), NODES, "must divide the engine's ranks"),
        (split(tensor=3), NODES, "must divide the engine's ranks"),
        (split(tensor=2, data=3), NODES, "must divide data"),
        (split(tensor=2) | MOONCAKE, NODES, "Mooncake"),
        (split(data=2) | MOONCAKE, NODES, "Mooncake"),
        (split(tensor=2) | {"kvCache": {"offload": {"memory": "1Gi"}}}, "spec.kvCache.offload", "shared memory"),
        (
            {"decode": HALVES | {"args": ["--mm-processor-cache-type=shm", "--mm-processor-cache-gb=1"]}},
            "spec.decode.args[0]",
            "other pods",
        ),
        ({"prefill": HALVES, "kvCache": {"port": 29500}}, "spec.kvCache.port", "master"),
    ],
)
def test_what_cannot_span_nodes_is_refused(errors, spec, path, cause):
    found = errors(**spec)
    assert list(found) == [path]
    assert cause in found[path]


@pytest.mark.parametrize(
    "spec",
    [
        split(tensor=2, pipeline=2) | MOONCAKE,
        split(tensor=2) | MOONCAKE | {"prefill": {}},
        split(tensor=2) | {"prefill": {}, "kvCache": {"offload": {"memory": "1Gi"}}},
    ],
)
def test_what_stays_within_a_pod_is_accepted(resource, spec):
    checked = validate(resource(**spec))
    assert [*checked.errors, *checked.warnings] == []


@pytest.mark.parametrize(
    ("nodes", "args", "paths"), [(2, [], set()), (4, [], {NODES}), (4, ["--enable-expert-parallel"], set())]
)
def test_data_ranks_on_followers_get_a_warning_only_if_each_spans_pods(resource, nodes, args, paths):
    checked = validate(resource(decode={"parallelism": {"tensor": 2, "data": 2, "nodes": nodes}, "args": args}))
    assert ({problem.path for problem in checked.warnings}, list(checked.errors)) == (paths, [])
