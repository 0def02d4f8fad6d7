"""From `helm install` to an answer and back to nothing, on a real node. The tests share one set of engines."""

import itertools
import json

import pytest

from rig.asking import MODEL, Endpoint, question
from rig.engine import ENGINE_FLAGS, TINY_QWEN, TINY_QWEN_FLAGS, Forwards, count_forwards
from rig.installed import OPERATOR_NAMESPACE, Applied, listed
from rig.kube import ClusterError
from rig.kube_programs import ENGINE_IMAGE, RUNTIME_IMAGE
from rig.pictures import noise
from rig.wait import until

POOLS = ("encoder", "prefill", "decode")
WHO_AM_I = """
import json, os
read_only = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
print(json.dumps({"uid": os.getuid(), "gid": os.getgid(), "read_only_root": read_only}))
"""


def resource(name, **changes):
    spec = {
        "model": {"name": TINY_QWEN, "servedNames": [MODEL], "dtype": "float32", "maxModelLen": 2048},
        "engine": {"accelerator": "cpu", "args": [*ENGINE_FLAGS, *TINY_QWEN_FLAGS]},
        "router": {"replicas": 1},
        **{pool: {} for pool in POOLS},
    }
    return {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": name}, "spec": spec | changes}


def everything(cluster):
    """Every object of every kind in the default namespace, so that a child cannot hide behind a missing label."""
    kinds = cluster.kubectl("api-resources", "--namespaced", "--verbs=list", "--output=name").stdout.split()
    kinds = ",".join(kind for kind in kinds if not kind.startswith("events"))
    return set(cluster.kubectl("get", kinds, "--output=name").stdout.split())


def identity(cluster, pod):
    where = ["--namespace", pod["metadata"]["namespace"], pod["metadata"]["name"]]
    return json.loads(cluster.kubectl("exec", *where, "--", "python3", "-c", WHO_AM_I).stdout)


def forwards(applied):
    return {pool: count_forwards(applied.log(pool)) for pool in POOLS}


@pytest.fixture(scope="module")
def claim(cluster):
    """A ReadWriteMany volume, bound by the real controller. The kubelet gives a local one to the pods' fsGroup."""
    sized = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    node = {"key": "kubernetes.io/hostname", "operator": "Exists"}
    volume = {
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/var/lib/embeddings"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
    }
    (cluster.state / "node1" / "lib" / "embeddings").mkdir()
    specs = {"PersistentVolume": volume, "PersistentVolumeClaim": {"resources": {"requests": {"storage": "1Gi"}}}}
    for kind, spec in specs.items():
        document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "embeddings"}, "spec": sized | spec}
        cluster.kubectl("apply", "--filename=-", stdin=json.dumps(document))
    return "embeddings"


@pytest.fixture(scope="module")
def at_first(cluster, claim):
    return everything(cluster)


@pytest.fixture(scope="module")
def qwen(cluster, claim, at_first):
    disks = {"sharedStorage": {"claimName": claim, "size": "64Mi"}, "offload": {"ssd": {"size": "8Mi"}}}
    applied = Applied(cluster, resource("qwen", encoderCache={"bufferSize": "1Mi", **disks}))
    applied.wait_until_ready()
    yield applied
    applied.delete()


def test_the_operator_runs_our_image_under_its_own_service_account(cluster):
    [pod] = listed(cluster, "pods", "--namespace", OPERATOR_NAMESPACE)
    account = pod["spec"]["serviceAccountName"]
    assert account != "default"
    assert [container["image"] for container in pod["spec"]["containers"]] == [RUNTIME_IMAGE.name]
    seen = identity(cluster, pod)
    assert seen["uid"] != 0
    assert seen["read_only_root"]
    user = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:{account}"
    assert cluster.kubectl("auth", "can-i", "*", "*", user, check=False).stdout.strip() == "no"


@pytest.mark.parametrize(
    ("change", "field"),
    [({"decode": {"replicaz": 1}}, "spec.decode.replicaz"), ({"decode": {"replicas": -1}}, "spec.decode.replicas")],
)
def test_kubectl_apply_names_a_wrong_field(cluster, change, field):
    before = everything(cluster)
    with pytest.raises(ClusterError, match=field):
        Applied(cluster, resource("refused", **change))
    assert {name for name in everything(cluster) - before if "refused" in name} == set()


def test_valid_names_a_field_that_only_the_operator_can_judge_and_no_pod_starts(cluster):
    applied = Applied(cluster, resource("invalid", decode={"args": ["--port=9000"]}))
    try:
        valid = until(lambda: applied.condition("Valid"), "the operator's verdict", 60)
        assert valid["status"] == "False"
        assert "spec.decode.args" in valid["message"]
        assert {name for name in everything(cluster) if "invalid" in name} == {"epdcluster.epd.dev/invalid"}
    finally:
        applied.delete()


def test_api_keys_come_from_a_secret_and_change_without_a_restart(cluster):
    def set_keys(keys):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "clients"}, "stringData": {"all": keys}}
        cluster.kubectl("apply", "--filename=-", stdin=json.dumps(secret))

    def is_let_in(key):
        with cluster.network():
            status = Endpoint(f"http://{pod['status']['podIP']}:8000").request("/v1/models", token=key).status
        return {401: False, 503: True}[status]

    set_keys("first\nsecond\n")
    router = {"replicas": 1, "apiKeySecretRef": {"name": "clients", "key": "all"}}
    unscheduled = {"podTemplate": {"spec": {"nodeSelector": {"example.com/pool": "none"}}}}
    applied = Applied(cluster, resource("keyed", router=router, **dict.fromkeys(POOLS, unscheduled)))

    def routers():
        return [each for each in applied.pods() if each["metadata"]["labels"]["epd.dev/role"] == "router"]

    try:
        until(routers, "the router's pod")
        cluster.kubectl("rollout", "status", "deployment/keyed-router", "--timeout=120s")
        [pod] = routers()
        assert [is_let_in(key) for key in (None, "first", "second", "third")] == [False, True, True, False]
        set_keys("second\nthird\n")
        turns = itertools.count()

        def has_new_keys():
            """A change to its pod makes the kubelet refresh a volume now, and not within a minute."""
            cluster.kubectl("annotate", "pod", pod["metadata"]["name"], f"turn={next(turns)}", "--overwrite")
            return is_let_in("third")

        until(has_new_keys, "the new key to work", 120)
        assert [is_let_in(key) for key in ("first", "second")] == [False, True]
        assert [each["status"]["containerStatuses"] for each in routers()] == [pod["status"]["containerStatuses"]]
    finally:
        applied.delete()
        cluster.kubectl("delete", "secret", "clients")
        until(lambda: not any("keyed" in name for name in everything(cluster)), "the children to go", 120)


@pytest.mark.parametrize("way", ["ask", "stream"])
def test_each_engine_does_only_its_own_stage_of_an_answer_through_the_service(qwen, way):
    before = forwards(qwen)
    with qwen.service() as service:
        answer = getattr(service, way)(question(noise(way), "What is this?"))
    assert answer.text
    assert answer.route == {"encode": "remote", "prefill": "remote"}
    assert {pool: count - before[pool] for pool, count in forwards(qwen).items()} == {
        "encoder": Forwards(vision=1, prefill=0),
        "prefill": Forwards(vision=0, prefill=1),
        "decode": Forwards(vision=0, prefill=0),
    }


def test_the_answer_depends_on_the_picture(qwen):
    with qwen.service() as service:
        first, second = (service.ask(question(noise(seed), "What is this?")) for seed in (1, 2))
    assert first.logprobs != pytest.approx(second.logprobs, abs=1e-3)


def test_engines_run_the_stock_image_as_its_non_root_user_with_a_read_only_root(cluster, qwen):
    pods = {pod["metadata"]["labels"]["epd.dev/role"]: pod for pod in qwen.pods()}
    assert pods.keys() == {*POOLS, "router"}
    for pool in POOLS:
        assert [container["image"] for container in pods[pool]["spec"]["containers"]] == [ENGINE_IMAGE.name]
        assert identity(cluster, pods[pool]) == {"uid": 2000, "gid": 0, "read_only_root": True}
    router = identity(cluster, pods["router"])
    assert router["uid"] != 0
    assert router["read_only_root"]


def test_with_the_encoder_scaled_away_a_picture_comes_from_the_shared_volume(cluster, qwen):
    asked = question(noise("shared"), "What is this?")
    with qwen.service() as service:
        first = service.ask(asked)
        for number in range(16):  # more than the consumers keep in memory
            service.ask(question(noise(f"crowd {number}"), max_tokens=1))
    assert "cannot write" not in qwen.log("encoder")
    cluster.kubectl("scale", "deployment/qwen-encoder", "--replicas=0")
    until(lambda: len(qwen.pods()) == 3, "the encoder's pod to end", 120)

    before = {pool: count_forwards(qwen.log(pool)) for pool in POOLS[1:]}
    with qwen.service() as service:
        answer = service.ask(question("Text in front.", noise("shared")))
        service.ask(asked).assert_same_as(first)
    assert answer.route == {"encode": "cached", "prefill": "remote"}
    assert [(count_forwards(qwen.log(pool)) - earlier).vision for pool, earlier in before.items()] == [0, 0]


def test_deleting_the_resource_removes_every_child(cluster, at_first, qwen):
    """Last in the file, because it ends the shared engines."""
    children = {"service/qwen", *(f"deployment.apps/qwen-{role}" for role in (*POOLS, "router"))}
    assert children <= everything(cluster) - at_first
    qwen.delete()
    until(lambda: not qwen.pods(), "the pods to end", 240)
    until(lambda: everything(cluster) == at_first, "every other child to go", 120)
