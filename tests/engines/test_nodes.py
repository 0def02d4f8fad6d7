"""A prefill engine with one tensor rank on its leader, and the other on a follower."""

from urllib.parse import urlsplit

import pytest

from rig.asking import CHAT, question
from rig.images import noise
from rig.stack import TOKEN
from rig.wait import until

pytestmark = pytest.mark.stacks("tp2-dp2")


def address(pod):
    return urlsplit(pod.url).hostname


def test_both_caches_move_through_the_followers_rank(stack, plain):
    def moved():
        return [
            stack.prefill.metric("epd_encoder_cache_bytes_total", direction="received"),
            stack.decode.metric("epd_kv_cache_bytes_total", direction="received"),
        ]

    (follower,) = stack.prefill.followers()
    asked, before = question(noise("two nodes"), "What is this?"), moved()
    offers = stack.encoder.request(CHAT, asked | {"max_tokens": 1}, TOKEN).json()["ec_transfer_params"]
    asked_of_both = asked | {"ec_transfer_params": offers}
    with stack.counting_forwards() as ran:
        to_prefill = asked_of_both | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        ticket = stack.prefill.request(CHAT, to_prefill, TOKEN).json()["kv_transfer_params"]
        response = stack.decode.ask(asked_of_both | {"kv_transfer_params": ticket}, TOKEN)

    response.assert_same_as(plain.ask(asked))
    assert ran == {"encoder": (0, 0), "prefill": (0, 1), "decode": (0, 0)}
    assert address(follower) != address(stack.prefill)
    assert [peer["host"] for peer in ticket["epd"]["peers"]] == [address(stack.prefill), address(follower)]
    # Each of the two ranks takes the whole item, and has one of the two heads of three blocks.
    (item,) = (entry["epd"]["size"] for entry in offers.values())
    expected = [before[0] + 2 * item, before[1] + 3 * 128 * 2 * 2 * 2 * 64 * 4]
    until(lambda: moved() == expected, f"the metrics to go from {before} to {expected}")
    assert (stack.prefill.recomputed(), stack.decode.recomputed()) == (0, 0)
