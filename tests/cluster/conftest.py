"""One node for the suite, which enforces NetworkPolicies, and on it one set of engines that the files use in order."""

import json
import subprocess
import sys

import pytest

from rig.installed import Applied, node_with_operator
from rig.kube_state import CONTROL_PLANE
from rig.on_node import ACCELERATOR, POOLS, create, download_from, everything, make_claim, resource, serving_hub
from rig.paths import CHECKOUT
from rig.policies import Enforcement
from rig.traffic import Connections


@pytest.fixture(scope="package")
def cluster():
    # Rebuilds the image if the source has changed, so that a bare `pytest` never tests an old one.
    subprocess.run(["make", "-s", "node", f"PYTHON={sys.executable}"], cwd=CHECKOUT, check=True)
    with node_with_operator() as cluster:
        cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        capacity = json.dumps({"status": {"capacity": {ACCELERATOR: len(POOLS)}}})
        cluster.kubectl("patch", "node", "node1", "--subresource=status", "--type=merge", "--patch", capacity)
        yield cluster


@pytest.fixture(scope="package")
def enforcement(cluster):
    """The tests read the engines' own ports, so they alone are let in everywhere."""
    with Enforcement(cluster, trusted=CONTROL_PLANE) as running:
        yield running


@pytest.fixture(autouse=True)
def under_enforced_policies(enforcement):
    yield
    enforcement.check()


@pytest.fixture(scope="package")
def hub(cluster):
    with serving_hub(cluster, token="hf_a_token_that_nothing_may_show") as hub:
        yield hub


@pytest.fixture(scope="package")
def connections(cluster):
    with Connections(cluster) as recording:
        yield recording


@pytest.fixture(scope="package")
def at_first(cluster, enforcement, hub):
    for name in "embeddings", "models":
        make_claim(cluster, name)
    create(cluster, "Secret", "hub", stringData={"token": hub.token})
    return everything(cluster)


@pytest.fixture(scope="package")
def without_token(cluster, hub, connections, at_first):
    brief = {"controlTimeout": "4s", "transferTimeout": "8s"}
    disks = {"sharedStorage": {"claimName": "embeddings", "size": "64Mi"}, "offload": {"ssd": {"size": "8Mi"}}}
    callers = {
        "clientsFrom": [
            {"ipBlock": {"cidr": f"{CONTROL_PLANE}/32"}},
            {"podSelector": {"matchLabels": {"app": "client"}}},
        ],
        "metricsFrom": [{"podSelector": {"matchLabels": {"app": "scraper"}}}],
    }
    document = resource(
        "qwen",
        encoderCache={"bufferSize": "1Mi", **disks, **brief},
        kvCache=brief,
        slo={"ttft": "1m"},
        security={"networkPolicy": callers},
        **{pool: {"resources": {"limits": {ACCELERATOR: 1}}, "rollout": {"minReady": "3s"}} for pool in POOLS},
    )
    download_from(hub, document)
    document["spec"]["engine"]["sleep"] = {"enabled": True, "level": 2}
    document["spec"]["model"]["revision"] = hub.commit
    applied = Applied(cluster, document)
    yield applied
    applied.delete()


@pytest.fixture(scope="package")
def refusal(without_token):
    message = without_token.wait_for("Ready", 120, reason="DownloadFailed")["message"]
    assert len(without_token.pods()) == 1, "only the router may start before the weights are there"
    return message


@pytest.fixture(scope="package")
def qwen(without_token, refusal):
    without_token.change(model={"tokenSecretRef": {"name": "hub", "key": "token"}})
    without_token.wait_until_ready()
    without_token.wait_for("TransfersVerified", status="True")
    return without_token
