"""Unequal ranks, data ranks, pipeline stages, video and sound, through the bundled connectors."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.asking import CHAT, question
from rig.images import noise, sound, video
from rig.stack import TOKEN
from rig.wait import until


def workers(pod):
    return sum(process.name().startswith("VLLM::Worker") for process in pod.processes())


@pytest.mark.stacks("tp1-tp2", "tp2-dp2")
def test_unequal_ranks_each_move_their_own_heads_once(stack, plain):
    def moved():
        ends = (stack.prefill, "sent"), (stack.decode, "received")
        return [
            pod.metric(f"epd_kv_cache_{name}_total", direction=way)
            for pod, way in ends
            for name in ("bytes", "transfers")
        ]

    sizes = [stack.recipe.spec[role].get("parallelism", {}).get("tensor", 1) for role in ("prefill", "decode")]
    assert workers(stack.prefill if sizes == [2, 1] else stack.decode) == 2
    asked, before = question(noise("heads"), "What is this?"), moved()
    with stack.counting_forwards() as ran:
        stack.ask(asked).assert_same_as(plain.ask(asked))
    assert (ran["prefill"].prefill, ran["decode"]) == (1, (0, 0))
    # Three blocks of 128 tokens, in 2 layers of 2 heads, with 64 float32 values each of K and V: one head a link.
    pages = 3 * 128 * 2 * 2 * 2 * 64 * 4
    expected = [earlier + more for earlier, more in zip(before, [pages, 2, pages, sizes[1]], strict=True)]
    until(lambda: moved() == expected, f"the metrics to go from {before} to {expected}")


@pytest.mark.stacks("tp2-dp2")
def test_each_data_rank_of_decode_pulls_for_its_own_requests(stack, plain):
    def received():
        return [
            stack.decode.metric(f"epd_{cache}_cache_bytes_total", direction="received", engine=rank)
            for cache in ("encoder", "kv")
            for rank in "01"
        ]

    before = received()
    asked = [question(noise(f"data rank {index}", (112, 112)), "What is this?") for index in range(8)]
    with ThreadPoolExecutor(len(asked)) as clients:
        for response, one in zip(clients.map(stack.ask, asked), asked, strict=True):
            response.assert_same_as(plain.ask(one))
            assert response.route == {"encode": "remote", "prefill": "remote"}
    until(lambda: all(now > earlier for now, earlier in zip(received(), before, strict=True)), "both ranks to count")
    assert stack.decode.recomputed() == 0


@pytest.mark.stacks("e-p-d", "tp2-dp2")
def test_a_video_gets_a_plain_servers_response(stack, plain):
    asked, other = (question(video(seed), noise("still", (112, 112)), "What happens?") for seed in ("one", "two"))
    stack.ask(other)
    with stack.counting_forwards() as ran:
        response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert response.logprobs != pytest.approx(plain.ask(other).logprobs, abs=1e-3), (
        "the comparison is blind to the video"
    )
    assert ran == {"encoder": (1, 0), "prefill": (0, 1), "decode": (0, 0)}


@pytest.mark.stacks("e-p-d")
def test_a_video_too_large_for_the_encoder_is_refused_and_the_next_is_served(stack, plain):
    long = question(video("long", frames=32, size=(448, 448), fps=2))
    assert stack.request(CHAT, long).status == plain.request(CHAT, long).status == 400
    assert stack.ask(question(video("short"))).route == {"encode": "remote", "prefill": "remote"}


@pytest.mark.stacks("e-p-d")
def test_an_image_past_the_encoders_cache_size_is_encoded_by_prefill(stack, plain):
    """The router knows that refusal by vLLM's words.

    vLLM raises this encoder's cache size to its largest video, 2,004 tokens. The image has 2,025, which prefill takes.
    """
    side = 45 * 28
    asked = question(noise("past the cache", (side, side)), max_tokens=4, mm_processor_kwargs={"max_pixels": side**2})
    with stack.counting_forwards() as ran:
        response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert response.route == {"encode": "fallback", "prefill": "remote"}
    assert ran == {"encoder": (0, 0), "prefill": (1, 1), "decode": (0, 0)}
    refusal = stack.encoder.request(CHAT, asked | {"max_tokens": 1}, TOKEN)
    assert (refusal.status, "exceeds the pre-allocated encoder cache size" in refusal.text) == (400, True)


@pytest.mark.stacks("e-p-d")
def test_two_videos_under_one_uuid_each_get_their_own_response(stack, plain):
    for frames in 4, 8:
        asked, labelled = (question(video("labelled", frames), "What happens?") for _ in range(2))
        labelled["messages"][0]["content"][0]["uuid"] = "the same"
        stack.ask(labelled).assert_same_as(plain.ask(asked))


@pytest.mark.stacks("e-p-d")
def test_one_image_with_two_sets_of_options_is_two_items_and_both_are_kept(stack, plain):
    sizes = [{"mm_processor_kwargs": {"max_pixels": side * side}} for side in (112, 224)]
    for opening, encodings in ("First.", 2), ("Again.", 0):
        asked = [question(opening, noise("options"), **size) for size in sizes]
        with stack.counting_forwards() as ran:
            responses = list(map(stack.ask, asked))
        for response, one in zip(responses, asked, strict=True):
            response.assert_same_as(plain.ask(one))
        assert responses[0].usage["prompt_tokens"] < responses[1].usage["prompt_tokens"]
        assert ran == {"encoder": (encodings, 0), "prefill": (0, 2), "decode": (0, 0)}


@pytest.mark.stacks("audio")
@pytest.mark.parametrize("form", ["audio_url", "input_audio"])
def test_a_sound_is_heard_by_the_encoder_and_served_by_two_pipeline_stages(stack, plain, form):
    asked, other = (question(sound(f"{form} {seed}"), "What is this?") for seed in range(2))
    if form == "input_audio":
        parts = asked["messages"][0]["content"]
        parts[0] = {"type": form, form: {"format": "wav", "data": parts[0]["audio_url"]["url"].partition(",")[2]}}
    with stack.counting_forwards() as ran:
        response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert response.logprobs != pytest.approx(plain.ask(other).logprobs, abs=1e-3), "the comparison is deaf"
    assert (ran, workers(stack.decode)) == ({"encoder": (1, 0), "decode": (0, 1)}, 2)
