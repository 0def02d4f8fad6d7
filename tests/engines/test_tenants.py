"""Tenants on real engines: they share no cache, and a queue in the router changes no response."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from rig.asking import MODEL, question
from rig.images import noise, sound
from rig.wait import until

pytestmark = pytest.mark.stacks("e-p-d")


@pytest.fixture
def shared(stack, tmp_path):
    for name in "default", "one", "two":
        (tmp_path / name).write_text(name)
    tenants = [{"name": name, "api_keys_file": str(tmp_path / name)} for name in ("one", "two")]
    with stack.another_router(api_keys_file=str(tmp_path / "default"), tenants=tenants) as router:
        yield router


def test_a_tenant_finds_its_own_work_in_the_caches_and_no_others(stack, shared):
    asked = question(noise("of tenants"), "What is this? " * 60, max_tokens=2)
    expected = stack.ask(asked)

    def work_for(tenant):
        images, start = stack.encoder.images_seen(), len(stack.prefill.log())
        shared.ask(asked, tenant).assert_same_as(expected)
        return stack.encoder.images_seen() - images, stack.prefill.tokens_run(start) > 200

    done = [work_for(tenant) for tenant in ("default", "one", "two", "one")]
    assert done == [(0, False), (1, True), (1, True), (0, False)]


@pytest.mark.stacks("asr")
def test_tenants_do_not_share_the_work_on_a_transcribed_file(stack, shared, plain):
    files = {"file": ("noise.wav", base64.b64decode(sound("of tenants").partition(",")[2]))}
    form = {"model": MODEL, "temperature": 0, "max_completion_tokens": 6, "language": "en"}

    def transcribed(server, key):
        headers = {"Authorization": f"Bearer {key}"}
        response = requests.post(f"{server.url}/v1/audio/transcriptions", form, files=files, headers=headers)
        return response.json()["text"]

    def items_processed_for(tenant):
        def misses():
            queries, hits = stack.decode.metrics("vllm:mm_cache_queries_total", "vllm:mm_cache_hits_total").values()
            return queries - hits

        before = misses()
        assert transcribed(shared, tenant) == expected
        return misses() - before

    assert plain.request("/health").status == 200
    expected = transcribed(plain, "")
    assert [items_processed_for(tenant) for tenant in ("default", "one", "two", "one", "default")] == [1, 1, 1, 0, 0]


def test_more_requests_than_the_engines_take_wait_in_the_router_and_are_all_served(stack):
    asked = question("Count.", max_tokens=40, ignore_eos=True)
    expected = stack.ask(asked)
    with stack.another_router() as router, ThreadPoolExecutor(8) as clients:
        first = [clients.submit(router.ask, asked | {"max_tokens": 150}) for _ in range(6)]
        until(lambda: router.metric("epd_router_pool_in_flight", role="decode") > 4, "decode to be full")
        router.ask(asked).assert_same_as(expected)
        assert all(each.result() for each in first)
        assert router.metric("epd_router_queue_time_seconds_sum") > 0
