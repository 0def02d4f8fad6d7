"""Videos of ordinary rates and lengths get a plain server's response, wherever their embeddings come from."""

import pytest

from rig.asking import question
from rig.pictures import film, frame_list, noise
from rig.wait import until

from .test_disks import crowd_out

SMALL = (56, 56)
# Frames a second, and frames. vLLM keeps 32 frames at most, and Qwen2.5-VL takes them in pairs.
RATES_AND_LENGTHS = [(1, 6), (2, 8), (24, 48), (25, 7), (25, 100), (29.97, 45), (30, 3), (30, 90), (0.2, 5)]


def videos(seed):
    files = [film(f"{seed} {fps}", frames, SMALL, fps) for fps, frames in RATES_AND_LENGTHS]
    return [*files, frame_list(f"{seed} even", 4), frame_list(f"{seed} odd", 5)]


def tower_runs(stack, plain, asked):
    """Return how often each pool ran its vision tower for these requests, which must get a plain server's response."""
    with stack.counting_forwards() as ran:
        answers = list(map(stack.ask, asked))
    wrong = []
    for index, (answer, one) in enumerate(zip(answers, asked, strict=True)):
        try:
            answer.assert_same_as(plain.ask(one))
        except AssertionError as difference:
            wrong.append(f"{index}: {difference}")
    assert not wrong, "\n".join(wrong)
    return {role: forwards.vision for role, forwards in ran.items() if forwards.vision}


def about(opening, *media):
    """Another opening keeps KV cache from standing in for the embeddings."""
    return question(opening, *media, "What happens?", max_tokens=4)


@pytest.mark.stacks("e-p-d", "e-pd")
def test_videos_are_encoded_once_and_answered_as_by_a_plain_server_cold_and_warm(stack, plain):
    clips = videos("warm")
    assert tower_runs(stack, plain, [about("Cold.", clip) for clip in clips]) == {"encoder": len(clips)}
    assert tower_runs(stack, plain, [about("Warm.", clip) for clip in clips]) == {}


@pytest.mark.stacks("e-p-d", "e-pd", "mooncake", "mooncake+nixl")
def test_a_video_beside_an_image_is_answered_as_by_a_plain_server(stack, plain):
    clip = film("beside", 45, SMALL, 29.97)
    assert tower_runs(stack, plain, [about("Both.", noise("beside", SMALL), clip)]) == {"encoder": 2}
    assert tower_runs(stack, plain, [about("Alone.", film("alone", 9, SMALL, 24))]) == {"encoder": 1}


@pytest.mark.stacks("e-pd")
@pytest.mark.parametrize(
    "options",
    [{"media_io_kwargs": {"video": {"num_frames": 6}}}, {"mm_processor_kwargs": {"max_pixels": 84 * 84}}],
    ids=["media_io_kwargs", "mm_processor_kwargs"],
)
def test_a_video_with_options_is_answered_as_by_a_plain_server(stack, plain, options):
    assert tower_runs(stack, plain, [about("Options.", film("options", 12, fps=3)) | options]) == {"encoder": 1}


@pytest.mark.stacks("disks")
def test_videos_from_disks_are_answered_as_by_a_plain_server(stack, plain):
    def hits():
        pods = [*stack.pools["encoder"], stack.prefill]
        return sum(pod.metric("epd_encoder_cache_disk_hits_total") for pod in pods)

    clips = videos("disks")
    assert tower_runs(stack, plain, [about("Cold.", clip) for clip in clips]) == {"encoder": len(clips)}
    crowd_out(stack, "videos")
    before = hits()
    assert tower_runs(stack, plain, [about("Stored.", clip) for clip in clips]) == {}
    until(lambda: hits() - before >= len(clips), "a hit on a disk for each video")
