"""With `split: auto`, each path gives a plain server's response, and the route names the engines that did the work."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.asking import question
from rig.images import noise
from rig.stack import TOKEN
from rig.wait import until

STACKS = pytest.mark.stacks("e-p-d", "gpu-runner", "smolvlm")


@pytest.fixture
def auto(stack):
    with stack.another_router(split="auto") as router:
        yield router
        assert router.metric("epd_router_fallbacks_total") == 0


def recomputed(stack):
    return stack.prefill.recomputed() + stack.decode.recomputed()


@STACKS
def test_an_idle_cluster_serves_an_image_on_one_engine_and_counts_no_fault(stack, auto, plain):
    asked, before = question(noise("in place"), "What is this?", max_tokens=4), recomputed(stack)
    with stack.counting_forwards() as ran:
        response = auto.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert response.route == {"encode": "local", "prefill": "local"}
    assert ran == {"encoder": (0, 0), "prefill": (0, 0), "decode": (1, 1)}
    assert recomputed(stack) == before


@STACKS
@pytest.mark.parametrize("order", [1, -1], ids=["split first", "whole first"])
def test_one_image_takes_either_path_in_turn(stack, auto, plain, order):
    """An engine then meets the item under one name as metadata and as bytes. Other words before it spoil the prefix."""
    image = noise(f"both paths {order}")
    for number, router in enumerate([stack, auto][::order]):
        asked = question(f"Look, {number}.", image, "What is this?", max_tokens=4)
        router.ask(asked).assert_same_as(plain.ask(asked))


@pytest.mark.stacks("e-p-d")
def test_a_conversation_has_the_cached_tokens_of_one_server(stack, auto, plain):
    def second_turn(server):
        asked = question("Go on, and on. " * 20, max_tokens=150, logit_bias={"264": 100})  # always " a"
        turns = [{"role": "assistant", "content": server.ask(asked).text}, {"role": "user", "content": "More."}]
        return server.ask(asked | {"messages": asked["messages"] + turns, "max_tokens": 1}).usage

    ours, theirs = second_turn(auto), second_turn(plain)
    assert ours["prompt_tokens_details"]["cached_tokens"] == theirs["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.stacks("e-p-d")
def test_prefill_responds_while_decode_is_behind(stack, auto, plain):
    asked = question("Who is free?", max_tokens=4)
    with ThreadPoolExecutor(64) as clients, stack.decode.loop_frozen():
        sent = []

        def one_is_served():
            sent.append(clients.submit(auto.stream, asked))
            return next((each.result() for each in sent if each.done()), None)

        response = until(one_is_served, "a response without decode")
    response.assert_same_as(plain.ask(asked))
    assert response.route["prefill"] == "local"
    assert auto.metric("epd_router_skips_total", stage="decode") > 0


@pytest.mark.stacks("e-p-d", "tp1-tp2")
def test_engines_describe_their_caches_and_agree_on_their_settings_whatever_their_parallelism(stack):
    prefill, decode = (pod.request("/epd/loaded", token=TOKEN).json() for pod in (stack.prefill, stack.decode))
    assert prefill["settings"] == decode["settings"]
    assert (prefill["max_requests"], prefill["without_tower"]) == (4, [])
    assert prefill["kv_tokens"] == prefill["prefix_tokens"] == (1 << 28) // (2 * 2 * 2 * 64 * 4)
