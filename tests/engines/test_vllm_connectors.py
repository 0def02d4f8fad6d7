"""What is particular to Mooncake and NIXL. Their responses are compared with a plain server's in test_responses."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from rig.asking import CHAT, question
from rig.images import noise
from rig.sockets import listening
from rig.stack import TOKEN
from rig.wait import until

FIRST_EPHEMERAL_PORT = 32768
REMOTE = {"encode": "remote", "prefill": "remote"}


@pytest.mark.stacks("e-p-d", "tp2-dp2", "mooncake", "mooncake+nixl", "mooncake+bundled", "bundled+nixl")
def test_the_planned_ports_are_the_ones_that_listen(stack):
    command = [Path(sys.executable).with_name("epd"), "ports", stack.file, "-o", "json"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for role, pod in stack.engines.items():
        # Ranks on one node talk through files, so they leave the DP RPC port free.
        planned = {each["port"] for each in plan if each["pool"] == role and each["name"] != "dp-rpc"}
        sockets = {one for process in pod.processes() for one in listening(process)}
        hosts = {urlsplit(each.url).hostname for each in (pod, *pod.followers())}
        on_the_pod = {port for address, port in sockets if str(address) in hosts}
        assert {port for port in on_the_pod if port < FIRST_EPHEMERAL_PORT} == planned, (role, sockets)


@pytest.mark.stacks("e-p-d", "tp1-tp2", "tp2-dp2", "disks", "audio", "bundled+nixl")
def test_no_other_machine_can_reach_a_run(stack):
    """Mooncake cannot be kept on loopback, so `epd run` starts it only where there is no other network."""
    sockets = {(process.name(), *one) for process in stack.processes() for one in listening(process)}
    assert len(sockets) > len(stack.engines)
    assert [(name, str(address), port) for name, address, port in sockets if not address.is_loopback] == []


@pytest.mark.stacks("mooncake")
def test_an_encoder_reuses_what_another_put_in_the_store(stack):
    first, second = stack.pools["encoder"]
    image = noise("shared")
    stored = stack.store.metric("master_key_count")
    before = first.forwards(), second.forwards()

    assert first.request(CHAT, question(image, max_tokens=1), TOKEN).status == 200
    until(lambda: stack.store.metric("master_key_count") > stored, "the store to have the item")
    assert second.request(CHAT, question(image, max_tokens=1), TOKEN).status == 200

    assert ((first.forwards() - before[0]).vision, (second.forwards() - before[1]).vision) == (1, 0)


@pytest.mark.stacks("mooncake+bundled")
def test_each_data_rank_gets_the_pushes_for_its_own_requests(stack, plain):
    def served():
        return [stack.prefill.metric("vllm:request_success_total", engine=rank) for rank in "01"]

    before = served()
    for index in range(20):
        asked = question(f"Question {index}:", noise(f"ranks {index}", (112, 112)))  # a known one would stay
        with stack.counting_forwards() as ran:
            response = stack.ask(asked)
        response.assert_same_as(plain.ask(asked))
        assert response.route == REMOTE
        assert (ran["prefill"], ran["decode"]) == ((0, 1), (0, 0))
        if all(now > earlier for now, earlier in zip(served(), before, strict=True)):
            return
    pytest.fail(f"one rank got every request: {served()}")


@pytest.mark.stacks("mooncake+bundled")
def test_pushes_for_refused_requests_leave_room_for_the_next(stack, plain):
    """Each rank's buffer holds six such images. The last is then asked about again, after its push was cancelled."""
    for index in range(16):
        assert stack.request(CHAT, question(noise(f"unclaimed {index}"), "word " * 3000)).status == 400
    asked = question(noise("unclaimed 15"), "What is this?")
    response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert response.route == REMOTE


@pytest.mark.last
@pytest.mark.stacks("mooncake+bundled")
def test_once_the_encoder_cache_fills_the_buffer_prefill_encodes_and_says_so(stack, plain):
    for index in range(2 * 6 + 1):
        asked = question(noise(f"filler {index}"), "What is this?")
        with stack.counting_forwards() as ran:
            response = stack.ask(asked)
        if response.route != REMOTE:
            break
    response.assert_same_as(plain.ask(asked))
    assert response.route == {"encode": "fallback", "prefill": "remote"}
    assert ran == {"encoder": (1, 0), "prefill": (1, 1), "decode": (0, 0)}


@pytest.mark.stacks("mooncake+nixl", "bundled+nixl")
def test_nixl_carries_the_pages(stack):
    before = stack.decode.metric("vllm:nixl_bytes_transferred_sum")
    stack.ask(question(noise("carried"), "What is this?"))
    # Three blocks of 128 tokens, in 2 layers of 2 heads, with 64 float32 values each of K and V.
    expected = before + 3 * 128 * 2 * 2 * 2 * 64 * 4
    until(lambda: stack.decode.metric("vllm:nixl_bytes_transferred_sum") == expected, "vLLM to count the bytes")


@pytest.mark.stacks("mooncake+nixl")
def test_prefill_frees_its_pages_when_decode_cannot_even_parse_the_request(stack):
    stack.ask(question("Decode has now met prefill."))
    with stack.counting_forwards() as ran:
        refusal = stack.request(CHAT, question("Hold this for nobody.", stream_options={"include_usage": True}))
    assert (refusal.status, ran["prefill"].prefill) == (400, 1)
    stack.assert_nothing_held()  # which gives up long before the lease of two minutes ends


@pytest.mark.stacks("bundled+nixl")
def test_decode_computes_the_prompt_and_says_so_when_the_lease_ends_before_it_reads(stack, plain):
    asked = question(noise("late"), "What is this?")
    [core] = [process for process in stack.decode.processes() if process.name() == "VLLM::EngineCore"]
    with stack.counting_forwards() as ran, ThreadPoolExecutor(1) as client:
        core.suspend()
        try:
            asking = client.submit(stack.ask, asked)
            until(lambda: stack.prefill.metric("vllm:nixl_num_kv_expired_reqs_total"), "the lease to end", 60)
        finally:
            core.resume()
    asking.result().assert_same_as(plain.ask(asked))
    assert asking.result().route == {"encode": "remote", "prefill": "fallback"}
    assert ran == {"encoder": (1, 0), "prefill": (0, 1), "decode": (0, 1)}
