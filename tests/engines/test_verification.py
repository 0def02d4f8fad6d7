"""The operator's question to the router, with no traffic, checked against the engines' own counters."""

from contextlib import nullcontext

import pytest

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.routes import VERIFY_PATH
from rig.stack import KEY
from rig.wait import until


def received(stack):
    """Mooncake has no counter. That its consumer ran no vision tower shows that it got the embeddings."""
    counters = {}
    if stack.recipe.spec.get("encoderCache", {}).get("connector") != "mooncake":
        reader = stack.prefill or stack.decode
        counters["embeddings"] = reader.metric("epd_encoder_cache_bytes_total", direction="received")
    if stack.prefill:
        bundled = stack.decode.metric("epd_kv_cache_bytes_total", direction="received")
        counters["kv"] = bundled + stack.decode.metric("vllm:nixl_bytes_transferred_sum")
    return counters


@pytest.mark.stacks("e-p-d", "disks", "mooncake+nixl", "audio")
def test_canaries_move_bytes_over_every_link(stack):
    token = ClusterKey(KEY).operator_token()
    before = received(stack)
    with stack.counting_forwards() as ran, fresh_router(stack) as router:
        requests = router.metric("epd_router_requests_total")
        until(lambda: router.request(VERIFY_PATH, {}, token).json()["state"] == "verified", "verification", 60)
        pods = router.request(VERIFY_PATH, {}, token).json()["pods"]
        assert router.metric("epd_router_requests_total") == requests

    assert pods == sorted(pod.pod for pool in stack.pools.values() for pod in pool)
    until(lambda: all(now > before[link] for link, now in received(stack).items()), "the engines to count the bytes")
    assert ran["encoder"].vision >= len(stack.pools["encoder"])
    assert not any(count.vision for role, count in ran.items() if role != "encoder")


def fresh_router(stack):
    """Return one without transfer stats from earlier tests. With Mooncake and NIXL, their requests leave none."""
    return nullcontext(stack) if stack.recipe.uses_vllms_connectors else stack.another_router()
