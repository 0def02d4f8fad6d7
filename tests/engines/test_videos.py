"""Videos of ordinary rates and lengths get a plain server's response, wherever their embeddings come from."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from blake3 import blake3

from epd_connector.contracts.keys import ClusterKey
from rig.asking import CHAT, question
from rig.images import frame_list, noise, video
from rig.stack import KEY, TOKEN
from rig.wait import until

from .test_disks import crowd_out

SMALL = (56, 56)
# Frames a second, and frames. vLLM keeps 32 frames at most, and Qwen2.5-VL takes them in pairs.
RATES_AND_LENGTHS = [(1, 6), (2, 8), (24, 48), (25, 7), (25, 100), (29.97, 45), (30, 3), (30, 90), (0.2, 5)]


def videos(seed):
    files = [video(f"{seed} {fps}", frames, SMALL, fps) for fps, frames in RATES_AND_LENGTHS]
    return [*files, frame_list(f"{seed} even", 4), frame_list(f"{seed} odd", 5)]


def tower_runs(stack, plain, asked):
    """Return how often each pool ran its vision tower for these requests, which must get a plain server's response."""
    with stack.counting_forwards() as ran:
        responses = list(map(stack.ask, asked))
    wrong = []
    for index, (response, one) in enumerate(zip(responses, asked, strict=True)):
        try:
            response.assert_same_as(plain.ask(one))
        except AssertionError as difference:
            wrong.append(f"{index}: {difference}")
    assert not wrong, "\n".join(wrong)
    return {role: forwards.vision for role, forwards in ran.items() if forwards.vision}


def about(opening, *media):
    """Another opening keeps KV cache from standing in for the embeddings."""
    return question(opening, *media, "What happens?", max_tokens=4)


@pytest.mark.stacks("e-p-d", "e-pd")
def test_videos_are_encoded_once_and_get_a_plain_servers_responses_cold_and_warm(stack, plain):
    clips = videos("warm")
    assert tower_runs(stack, plain, [about("Cold.", clip) for clip in clips]) == {"encoder": len(clips)}
    assert tower_runs(stack, plain, [about("Warm.", clip) for clip in clips]) == {}


@pytest.mark.stacks("e-p-d", "e-pd", "mooncake", "mooncake+nixl")
def test_a_video_beside_an_image_gets_a_plain_servers_response(stack, plain):
    clip = video("beside", 45, SMALL, 29.97)
    assert tower_runs(stack, plain, [about("Both.", noise("beside", SMALL), clip)]) == {"encoder": 2}
    assert tower_runs(stack, plain, [about("Alone.", video("alone", 9, SMALL, 24))]) == {"encoder": 1}


@pytest.mark.stacks("e-pd")
@pytest.mark.parametrize(
    "options",
    [{"media_io_kwargs": {"video": {"num_frames": 6}}}, {"mm_processor_kwargs": {"max_pixels": 84 * 84}}],
    ids=["media_io_kwargs", "mm_processor_kwargs"],
)
def test_a_video_with_options_gets_a_plain_servers_response(stack, plain, options):
    assert tower_runs(stack, plain, [about("Options.", video("options", 12, fps=3)) | options]) == {"encoder": 1}


@pytest.mark.stacks("disks")
def test_videos_from_disks_get_a_plain_servers_responses(stack, plain):
    def hits():
        pods = [*stack.pools["encoder"], stack.prefill]
        return sum(pod.metric("epd_encoder_cache_disk_hits_total") for pod in pods)

    clips = videos("disks")
    assert tower_runs(stack, plain, [about("Cold.", clip) for clip in clips]) == {"encoder": len(clips)}
    crowd_out(stack, "videos")
    before = hits()
    assert tower_runs(stack, plain, [about("Stored.", clip) for clip in clips]) == {}
    until(lambda: hits() - before >= len(clips), "a hit on a disk for each video")


def ask_as_the_first_release_did(stack, media, text):
    """Send an item to prefill under its first id and by whatever metadata the encoder returns."""
    asked = question(media, text)
    part = asked["messages"][0]["content"][0]
    modality, data = part["type"].removesuffix("_url"), part[part["type"]]["url"].partition(",")[2]
    named = f'["{modality}",false,[null,null,null]],{data}"'.encode()
    part["uuid"] = blake3(named, key=ClusterKey(KEY).derive("media identity")).hexdigest()
    offers = stack.encoder.request(CHAT, asked | {"max_tokens": 1}, TOKEN).json()["ec_transfer_params"]
    (entry,) = offers.values()
    kind = f"{modality}_embeds"
    asked["messages"][0]["content"][0] = {"type": kind, kind: entry["metadata"], "uuid": part["uuid"]}
    return stack.prefill.ask(asked | {"ec_transfer_params": offers}, TOKEN)


def empty_kv_cache_in_memory(pod):
    path, headers = "/reset_prefix_cache?reset_external=true", {"Authorization": f"Bearer {TOKEN}"}

    def is_emptied():
        with closing(http.client.HTTPConnection(urlsplit(pod.url).netloc, timeout=30)) as connection:
            connection.request("POST", path, headers=headers)
            return json.load(connection.getresponse())["success"]

    until(is_emptied, "the prefix cache to be reset")


@pytest.mark.stacks("disks")
def test_kv_cache_that_the_first_release_stored_misses_for_a_video_and_hits_for_an_image(stack, plain):
    prefill, text = stack.prefill, " ".join(f"Line {number} after the item." for number in range(40))
    clip, image = video("first release", 5, SMALL, 0.2), noise("first release", SMALL)
    written = prefill.metric("epd_kv_cache_disk_writes_total")
    of_clip, of_image = (ask_as_the_first_release_did(stack, media, text) for media in (clip, image))
    assert of_clip.logprobs != pytest.approx(plain.ask(question(clip, text)).logprobs, abs=1e-3), "it was not wrong"
    chunks = [response.usage["prompt_tokens"] // 128 for response in (of_clip, of_image)]
    assert min(chunks) > 0
    until(lambda: prefill.metric("epd_kv_cache_disk_writes_total") == written + sum(chunks), "every chunk's write")

    def from_disk(media):
        """Return how many of the prompt's tokens prefill did not compute, and which pools ran their tower."""
        empty_kv_cache_in_memory(prefill)
        start, asked = len(prefill.log()), question(media, text)
        towers = tower_runs(stack, plain, [asked])
        return plain.ask(asked).usage["prompt_tokens"] - prefill.tokens_run(start), towers

    assert from_disk(image) == (128 * chunks[1], {})
    assert from_disk(clip) == (0, {"encoder": 1})
    assert from_disk(clip) == (128 * chunks[0], {})
