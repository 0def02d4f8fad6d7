"""Engines that are frozen, killed or told to stop. Each test is its stack's last, as it leaves engines down."""

import os
import signal

import pytest

from rig.asking import CHAT, question
from rig.images import noise
from rig.run import is_alive
from rig.stack import TOKEN

pytestmark = pytest.mark.last


def handed_off(stack, asked):
    """The request as decode would get it. Without the router, so that the leases stay open."""
    if stack.encoder:
        offers = stack.encoder.request(CHAT, asked | {"max_tokens": 1}, TOKEN).json()["ec_transfer_params"]
        asked = asked | {"ec_transfer_params": offers}
    to_prefill = asked | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return asked | {"kv_transfer_params": stack.prefill.request(CHAT, to_prefill, TOKEN).json()["kv_transfer_params"]}


@pytest.mark.stacks("tp2-dp2")
def test_engines_that_are_told_to_stop_serve_their_leases_and_then_exit(running, plain):
    stack, asked = running, question(noise("drained"), "What is this?")
    stack.assert_nothing_held()
    for_decode = handed_off(stack, asked)
    leaving = {stack.encoder: signal.SIGINT, stack.prefill: signal.SIGTERM}
    pids = [process.pid for pod in leaving for process in pod.processes()]
    files, before = stack.encoder.shared_memory() | stack.prefill.shared_memory(), stack.decode.forwards()
    (follower,) = stack.prefill.followers()
    os.kill(follower.pid, signal.SIGTERM)  # a group's pods are told together, and it holds half of the pages
    stack.run.until(lambda: "for the leader to stop" in stack.run.log(follower.pod), "the follower to wait")
    for pod, number in leaving.items():
        os.kill(pod.pid, number)
    for pod in leaving:
        stack.run.until(lambda pod=pod: "start mode=drain" in stack.run.log(pod.pod), f"{pod.pod} to drain")

    # Text in front keeps the pages from standing in for the embeddings.
    again = question("Look once more.", noise("drained"))
    stack.decode.ask(again | {"ec_transfer_params": for_decode["ec_transfer_params"]}, TOKEN).assert_same_as(
        plain.ask(again)
    )
    stack.decode.ask(for_decode, TOKEN).assert_same_as(plain.ask(asked))

    assert (stack.decode.forwards() - before, stack.decode.recomputed()) == ((0, 1), 0)
    stack.run.until(lambda: not any(map(is_alive, pids)), "both to exit, long before their timeout", 60)
    assert files
    assert [path for path in files if path.exists()] == []


@pytest.mark.stacks("tp2-dp2")
def test_an_engine_with_two_api_servers_finishes_its_requests_when_told_to_stop(running):
    pod, asked = running.decode, question("Go on.", max_tokens=200, ignore_eos=True, stream=True)
    pids = [process.pid for process in pod.processes()]
    with pod.sending(CHAT, asked, TOKEN) as call:
        stream = call.getresponse()
        os.kill(pod.pid, signal.SIGTERM)
        events = stream.read().decode()

    assert ('"finish_reason":"length"' in events, events.endswith("data: [DONE]\n\n")) == (True, True)
    running.run.until(lambda: "draining 1 requests" in running.run.log(pod.pod), "a sign that it was still running")
    running.run.until(lambda: not any(map(is_alive, pids)), "it to exit, long before its timeout", 60)


@pytest.mark.stacks("tp1-tp2")
def test_decode_outlives_a_prefill_that_freezes_and_then_dies(running, plain):
    stack = running
    asked = [question(noise(fate), "What is this?") for fate in ("frozen", "killed")]
    first, second = (handed_off(stack, one) for one in asked)
    with stack.prefill.frozen():
        stack.decode.ask(first, TOKEN).assert_same_as(plain.ask(asked[0]))
    stack.prefill.kill()
    stack.decode.ask(second, TOKEN).assert_same_as(plain.ask(asked[1]))

    assert [stack.decode.recomputed(reason=reason) for reason in ("timeout", "peer_lost")] == [1, 1]
    stack.run.until(lambda: not stack.decode.held(), "decode to hold nothing")
