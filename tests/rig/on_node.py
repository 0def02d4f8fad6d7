"""What the tests on a node share: their resource, their volumes, and ways to look at the node."""

import contextlib
import json

from rig.asking import MODEL, question
from rig.engine import ENGINE_FLAGS, TINY_QWEN, TINY_QWEN_FLAGS
from rig.hub import Hub
from rig.kube_state import CONTROL_PLANE

ACCELERATOR = "example.com/accelerator"
POOLS = ("encoder", "prefill", "decode")
LONG = question("Go on.", max_tokens=1900, ignore_eos=True, stream=True, stream_options={"include_usage": True})
WHO_AM_I = """
import json, os
read_only = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
print(json.dumps({"uid": os.getuid(), "gid": os.getgid(), "read_only_root": read_only}))
"""


def resource(name, **changes):
    spec = {
        "model": {"name": TINY_QWEN, "servedNames": [MODEL], "dtype": "float32", "maxModelLen": 2048},
        "engine": {"accelerator": "cpu", "args": [*ENGINE_FLAGS, *TINY_QWEN_FLAGS]},
        "router": {"replicas": 1, "split": "always"},
        **{pool: {} for pool in POOLS},
    }
    return {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": name}, "spec": spec | changes}


@contextlib.contextmanager
def serving_hub(cluster, token=None):
    """Serve the tiny Qwen where pods can reach it."""
    with contextlib.ExitStack() as stack:
        with cluster.network():
            hub = stack.enter_context(Hub(TINY_QWEN, token=token, host=CONTROL_PLANE))
        yield hub


def download_from(hub, document):
    """Have the resource get its weights from that hub, onto the claim `models`."""
    # The rig's image is offline, and has a cache of its own.
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": "/models/huggingface/hub"}
    document["spec"]["engine"]["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    document["spec"]["model"] |= {"name": hub.name, "volume": {"claimName": "models"}}


def everything(cluster):
    """Every object of every kind in the default namespace, so that a child cannot hide behind a missing label."""
    kinds = cluster.kubectl("api-resources", "--namespaced", "--verbs=list", "--output=name").stdout.split()
    kinds = ",".join(kind for kind in kinds if not kind.startswith("events"))
    return set(cluster.kubectl("get", kinds, "--output=name").stdout.split())


def identity(cluster, pod):
    where = ["--namespace", pod["metadata"]["namespace"], pod["metadata"]["name"]]
    return json.loads(cluster.kubectl("exec", *where, "--", "python3", "-c", WHO_AM_I).stdout)


def create(cluster, kind, name, **fields):
    document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
    cluster.kubectl("apply", "--filename=-", stdin=json.dumps(document))


def make_claim(cluster, name):
    """A ReadWriteMany volume, bound by the real controller. The kubelet gives a local one to the pods' fsGroup."""
    sized = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    node = {"key": "kubernetes.io/hostname", "operator": "Exists"}
    volume = {
        "capacity": {"storage": "1Gi"},
        "local": {"path": f"/var/lib/{name}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
    }
    (cluster.state / "node1" / "lib" / name).mkdir()
    create(cluster, "PersistentVolume", name, spec=sized | volume)
    claim = {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    create(cluster, "PersistentVolumeClaim", name, spec=sized | claim)


def tokens_in(stream):
    """Reads it to its end, which must be a proper one."""
    *_, usage, end = stream.read().decode().split("data: ")
    assert end.strip() == "[DONE]", end
    return json.loads(usage)["usage"]["completion_tokens"]
