"""The previous release's own chart, image and engines are upgraded on a node, by the steps in CHANGELOG.md.

The node is this suite's own, because that of tests/cluster has the new CRD and operator from its start.
"""

import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from epd_connector.contracts.labels import PROTOCOL
from epd_operator.kube.objects import protocol_of
from rig.asking import CHAT, Endpoint, question
from rig.disks import entries_in
from rig.engine import count_forwards
from rig.images import noise
from rig.installed import Applied, deploy_chart
from rig.kube import Cluster
from rig.kube_programs import ENGINE_IMAGE, PREVIOUS_IMAGE, RUNTIME_IMAGE
from rig.kube_state import CONTROL_PLANE
from rig.on_node import download_from, make_claim, resource, serving_hub
from rig.paths import CHECKOUT, PREVIOUS_SOURCE
from rig.policies import Enforcement
from rig.traffic import steady_load
from rig.wait import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]

EPD = Path(sys.executable).with_name("epd")
POOLS = ("encoder", "decode")
QUESTIONS = [*(question(noise(f"steady {number}"), "What is this?") for number in range(3)), question("Only text.")]
IMAGE = noise("stored")
LONG_PROMPT = question(" ".join(f"Line {number} of a long text." for number in range(60)))
CHUNK = 128
"""The tokens in one entry of KV cache."""


@pytest.fixture
def cluster():
    install = [sys.executable, "-m", "hack.install", "upgrade"]
    subprocess.run(install, cwd=CHECKOUT, env=os.environ | {"PYTHONPATH": "tests"}, check=True)
    with (
        Cluster(nodes=1, images=[ENGINE_IMAGE, PREVIOUS_IMAGE, RUNTIME_IMAGE]) as cluster,
        Enforcement(cluster, trusted=CONTROL_PLANE) as enforcement,
    ):
        cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        deploy_chart(cluster, PREVIOUS_SOURCE, PREVIOUS_IMAGE, "install", "--create-namespace")
        yield cluster
        enforcement.check()


@pytest.fixture
def hub(cluster):
    with serving_hub(cluster) as hub:
        yield hub


@pytest.fixture
def qwen(cluster, hub):
    """Return an open cluster that follows a branch, with its weights and both caches on claims."""
    for name in "models", "caches":
        make_claim(cluster, name)
    ssd = {"claimName": "caches", "size": "64Mi"}
    document = resource(
        "qwen",
        router={},
        encoderCache={"bufferSize": "4Mi", "offload": {"ssd": ssd}},
        kvCache={"offload": {"memory": "64Mi", "ssd": ssd}},
    )
    del document["spec"]["prefill"]
    download_from(hub, document)
    applied = Applied(cluster, document)
    applied.wait_until_ready()
    applied.wait_for("TransfersVerified", 120, status="True")
    return applied


def protocols(qwen):
    return {protocol_of(pod) for pod in qwen.pods()}


def stored(qwen, folder):
    """Return the entries whose writing has ended."""
    return {path for path in entries_in(qwen.cluster.state / "node1/lib/caches" / folder) if not path.suffix}


def ask_and_store(qwen, service, asked, folder, count):
    """Return the response, once `count(response)` new entries are in that folder."""
    before = stored(qwen, folder)
    response = service.ask(asked)
    until(lambda: len(stored(qwen, folder) - before) >= count(response), f"new entries in {folder}")
    return response


def chunks_in(response):
    return (response.usage["prompt_tokens"] - 1) // CHUNK


def follow_the_changelog(qwen, service):
    """Take steps 1 to 7, for a cluster that gets keys."""
    cluster, kubectl = qwen.cluster, qwen.cluster.kubectl

    validated = cluster.run(EPD, "validate", "-", stdin=json.dumps(qwen.get()))
    # This one warning is of stock vLLM. The rig's plugin can offload from a CPU.
    assert re.findall(r"qwen: (spec\S*):", validated.stderr) == ["spec.kvCache.offload"]

    qwen.change(decode={"rollout": {"maxSurge": 1}})

    key = secrets.token_hex(32)
    kubectl("create", "secret", "generic", "clients", f"--from-literal=keys={key}")
    service.key = key

    kubectl("annotate", "epd/qwen", "epd.dev/paused=true")

    deploy_chart(cluster, CHECKOUT, RUNTIME_IMAGE, "upgrade", "--reset-then-reuse-values")

    qwen.change(runtimeImage=None)
    qwen.change(router={"apiKeySecretRef": {"name": "clients", "key": "keys"}})
    qwen.change(router={"split": "always"})  # or the idle encoder, and so its disk, would be skipped
    qwen.wait_for("Valid", 120, status="True")
    qwen.wait_for("Progressing", reason="Paused")
    assert protocols(qwen) == {1}

    kubectl("annotate", "epd/qwen", "epd.dev/paused-")
    qwen.wait_for("Progressing", 1200, status="False", reason="Complete")
    qwen.wait_for("Ready", status="True")


def test_no_request_fails_and_what_the_old_engines_stored_is_not_computed_again(cluster, hub, qwen):
    address = cluster.kubectl("get", "service/qwen", "--output=jsonpath={.spec.clusterIP}").stdout
    service = Endpoint(f"http://{address}:8000")
    with cluster.network():
        until(lambda: service.responds("/v1/models"), "the Service to answer", 60)
        about_image = ask_and_store(qwen, service, question(IMAGE), "encoder-ssd", lambda _: 1)
        about_text = ask_and_store(qwen, service, LONG_PROMPT, "kv-ssd", chunks_in)
        entries = {path: path.read_bytes() for folder in ("encoder-ssd", "kv-ssd") for path in stored(qwen, folder)}

        with steady_load(service, QUESTIONS) as responses:
            follow_the_changelog(qwen, service)
            until(lambda: protocols(qwen) == {PROTOCOL}, "the last old pod to go", 240)
            qwen.wait_for("TransfersVerified", 120, status="True")
            sent = len(responses)
            until(lambda: len(responses) >= sent + 2 * len(QUESTIONS), "responses from the upgraded cluster", 120)
        print(f"{len(responses)} requests, none lost")
        assert ["x-epd-revision" in responses[index].headers for index in (0, -1)] == [False, True]
        assert Endpoint(service.url).request(CHAT, QUESTIONS[0]).status == 401
        assert {each["restartCount"] for pod in qwen.pods() for each in pod["status"]["containerStatuses"]} == {0}

        assert hub.downloads.count("model.safetensors") == 1
        assert [path.name for path, content in entries.items() if path.read_bytes() != content] == []

        # Text in front keeps KV cache from standing in for the embeddings.
        before = [count_forwards(qwen.log(pool)).vision for pool in POOLS]
        assert service.ask(question("Text in front.", IMAGE)).route["encode"] == "remote"
        service.ask(question(IMAGE)).assert_same_as(about_image)
        assert [count_forwards(qwen.log(pool)).vision for pool in POOLS] == before
        service.ask(question(noise("never stored")))
        assert [count_forwards(qwen.log(pool)).vision for pool in POOLS] == [before[0] + 1, before[1]]

        start = len(qwen.log("decode"))
        service.ask(LONG_PROMPT).assert_same_as(about_text)
        computed = re.findall(r"EPD_RIG_FORWARD prefill tokens=(\d+)", qwen.log("decode")[start:])
        assert 0 < sum(map(int, computed)) <= CHUNK < about_text.usage["prompt_tokens"] // 2
