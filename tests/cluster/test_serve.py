"""From a hub to an answer, and what the status and the metrics say of it."""

from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rig import monitoring
from rig.asking import CHAT, Endpoint, question
from rig.engine import Forwards, count_forwards
from rig.images import noise
from rig.kube_programs import ENGINE_IMAGE
from rig.on_node import POOLS, identity
from rig.traffic import blocked
from rig.wait import until


def forwards(applied):
    return {pool: count_forwards(applied.log(pool)) for pool in POOLS}


def test_a_gated_model_is_refused_in_the_status_and_with_a_token_it_is_downloaded_once(cluster, hub, refusal, qwen):
    assert "gated" in refusal
    assert "spec.model.tokenSecretRef" in refusal
    downloads = Counter(hub.downloads)
    assert downloads["model.safetensors"] == 1
    assert set(downloads.values()) == {1}
    shown = cluster.kubectl("get", "epd,deployments,jobs,pods,events", "--output=json").stdout
    logs = cluster.kubectl("logs", "--selector=epd.dev/cluster", "--tail=-1").stdout
    assert hub.token not in shown + logs


def test_transfers_are_verified_without_any_client(qwen):
    """The fixture has waited for that, and this is the first test that could have asked anything."""
    assert qwen.condition("TransfersVerified")["status"] == "True"
    (prefill,), (decode,) = qwen.pods("prefill"), qwen.pods("decode")
    with qwen.cluster.network():
        assert at(prefill).metric("epd_encoder_cache_bytes_total", direction="received") > 0
        assert at(decode).metric("epd_kv_cache_bytes_total", direction="received") > 0


def at(pod, port=8000):
    return Endpoint(f"http://{pod['status']['podIP']}:{port}")


def test_only_the_generated_key_opens_the_api_and_the_metrics_port_has_none(cluster, qwen):
    (router,), asked = qwen.pods("router"), question("Hello")
    with qwen.service() as service:
        assert [Endpoint(service.url).request(CHAT, asked, key).status for key in (None, "a guess")] == [401, 401]
        assert service.ask(asked).text
        assert at(router, 9090).metric("epd_router_requests_total") >= 3
        assert at(router, 9090).request(CHAT, asked, service.key).status == 404
    shown = cluster.kubectl("get", "epd,deployments,pods,events", "--output=json").stdout
    assert service.key not in shown + qwen.log("router")


@pytest.mark.parametrize("way", ["ask", "stream"])
def test_each_engine_does_only_its_own_stage_of_a_response_through_the_service(qwen, way):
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


def test_the_response_depends_on_the_image(qwen):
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


def test_a_blocked_cache_port_leaves_responses_right_and_shows_in_the_status_until_it_is_opened(cluster, qwen):
    (prefill,), (decode,) = qwen.pods("prefill"), qwen.pods("decode")
    asked = question(noise("blocked"), "What is this?")
    with qwen.service() as service:
        # With another salt the same question meets no cache.
        expected, before = service.ask(asked | {"cache_salt": "open"}), forwards(qwen)
        with blocked(cluster, decode, prefill, (5600, 5601)):
            answer = service.ask(asked | {"cache_salt": "blocked"})
            assert (forwards(qwen)["decode"] - before["decode"]).prefill >= 1
            failing = qwen.wait_for("TransfersVerified", 90, status="False")
            assert qwen.condition("Degraded")["reason"] == "TransfersFailing"
        answer.assert_same_as(expected)
        assert answer.route == {"encode": "remote", "prefill": "fallback"}
        assert all(pod["metadata"]["name"] in failing["message"] for pod in (prefill, decode))

        qwen.wait_for("TransfersVerified", 90, status="True")
        assert service.ask(asked | {"cache_salt": "open again"}).route["prefill"] == "remote"


def test_every_metric_of_the_dashboard_and_the_alerts_is_exposed(cluster, qwen):
    """Some series appear only after a first failure. The last test has caused some, and this causes the rest."""
    (router,), (encoder,), (prefill,) = qwen.pods("router"), qwen.pods("encoder"), qwen.pods("prefill")
    with qwen.service() as service:
        assert service.request(CHAT, question("Count.", max_tokens=4, ignore_eos=True, stream=True)).status == 200
        with blocked(cluster, prefill, encoder, (14579, 14580)):
            service.ask(question(noise("no pull")))
        with blocked(cluster, router, encoder, (8000,), "reject with tcp reset"):
            service.ask(question(noise("no encoder")))
        texts = [at(pod).request("/metrics").text for pod in qwen.pods()]
    samples = [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]

    named = {name for name in monitoring.named_metrics() if not name.startswith(monitoring.NEEDS_KV_OFFLOAD)}
    assert named - {sample.name for sample in samples} == set()
    exposed = {(sample.name, label) for sample in samples for label in sample.labels}
    labels = {(name, label) for name in named for label in monitoring.named_labels().get(name, ())}
    assert labels - exposed == set()
    until(lambda: qwen.condition("TransfersVerified")["status"] == "True", "the links to be whole again", 90)
