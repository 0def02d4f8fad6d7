"""The connectors work under the model runners and the asynchronous scheduler that vLLM uses on GPUs.

What ran is read from the lines that the CPU plugin logs inside each engine. Responses are short and greedy, because
Triton's interpreter runs the kernels.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from rig.asking import CHAT, question
from rig.images import noise, video
from rig.wait import until

GPU_RUNNER = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
ENCODER_RUNNER = "vllm.v1.worker.mm_encoder_model_runner.MMEncoderModelRunner"
RUNNERS = {"encoder": ENCODER_RUNNER, "prefill": GPU_RUNNER, "decode": GPU_RUNNER}
BLOCK = 128
MAX_SEQUENCES = 4
# The tiny model's embedding has 256 float32 values. A token's K and V have 64 each, in 2 layers of 2 heads.
EMBEDDING_BYTES = 256 * 4
BLOCK_BYTES = BLOCK * 2 * 64 * 4 * 2 * 2

BOTH = pytest.mark.stacks("gpu-runner", "gpu-runner-tp1-tp2")


@dataclass
class Activity:
    """What one engine logged while a test watched it."""

    log: str

    def _numbers(self, name):
        return [int(number) for number in re.findall(rf"EPD_RIG_{name}=(\d+)", self.log)]

    @property
    def runners(self):
        return set(re.findall(r"EPD_RIG_STEP runner=([\w.]+)", self.log))

    @property
    def items_encoded(self):
        return sum(self._numbers("FORWARD vision items"))

    @property
    def prompt_tokens(self):
        """Count the tokens of its forwards that are larger than a step of decoding can be."""
        return sum(tokens for tokens in self._numbers("FORWARD prefill tokens") if tokens > MAX_SEQUENCES)

    @property
    def requests_ahead(self):
        """List, for each step of the asynchronous scheduler, how many requests still awaited their previous token."""
        return self._numbers("ASYNC ahead")

    @property
    def staged_bytes(self):
        return sum(self._numbers("STAGED bytes"))


@contextmanager
def watching(stack):
    """Yield a dictionary that afterwards has each role's `Activity`, and check that no transfer was given up."""
    starts, seen = {role: len(pod.log()) for role, pod in stack.engines.items()}, {}
    yield seen
    stack.assert_nothing_held()
    seen.update({role: Activity(pod.log()[starts[role] :]) for role, pod in stack.engines.items()})
    assert (stack.prefill.recomputed(), stack.decode.recomputed()) == (0, 0)


def each(seen, name):
    return {role: getattr(activity, name) for role, activity in seen.items()}


def short(*parts, **fields):
    return question(*parts, **{"max_tokens": 5, **fields})


def kv_bytes(response):
    """Return the size of the blocks that decode reads: those of all the prompt's tokens but the last."""
    return -(-(response.usage["prompt_tokens"] - 1) // BLOCK) * BLOCK_BYTES


# Each prompt's parts, and how many embeddings each of its items has.
PROMPTS = {
    "text": (lambda seed: [f"{seed}: name a river, and say where it rises."], []),
    "image": (lambda seed: [noise(seed), "What is this?"], [256]),
    "two images": (lambda seed: [noise(seed), noise(f"{seed} wide", (336, 112)), "Compare them."], [256, 48]),
    "video": (lambda seed: [video(seed, frames=8, fps=2), "What happens?"], [64]),
}


@BOTH
@pytest.mark.parametrize("how", ["ask", "stream"])
@pytest.mark.parametrize("name", PROMPTS)
def test_each_stage_runs_once_on_its_own_engine_and_every_byte_is_staged(stack, plain, name, how):
    parts, items = PROMPTS[name]
    request = short(*parts(f"gpu {name} {how}"))
    with watching(stack) as seen:
        response = getattr(stack, how)(request)

    response.assert_same_as(plain.ask(request))
    assert response.route == {"encode": "remote" if items else "none", "prefill": "remote"}
    assert each(seen, "runners") == {role: {RUNNERS[role]} if items or role != "encoder" else set() for role in RUNNERS}
    assert each(seen, "items_encoded") == {"encoder": len(items), "prefill": 0, "decode": 0}
    assert each(seen, "prompt_tokens") == {"encoder": 0, "prefill": response.usage["prompt_tokens"], "decode": 0}
    embeddings, blocks = sum(items) * EMBEDDING_BYTES, kv_bytes(response)
    assert each(seen, "staged_bytes") == {"encoder": embeddings, "prefill": embeddings + blocks, "decode": blocks}


@BOTH
def test_decode_schedules_each_step_before_it_has_the_previous_token(stack):
    with watching(stack) as seen:
        stack.ask(short(noise("gpu ahead", (112, 112)), "What is this?", ignore_eos=True))
    assert each(seen, "requests_ahead") == {"encoder": [0], "prefill": [0], "decode": [0, 1, 1, 1, 1]}


@BOTH
def test_requests_at_once_share_steps_and_each_get_their_own_response(stack, plain):
    requests = [short(noise(f"gpu crowd {index % 4}", (224, 224)), f"Question {index}?") for index in range(6)]
    with watching(stack) as seen:
        responses = all_at_once(stack, requests)

    for response, request in zip(responses, requests, strict=True):
        response.assert_same_as(plain.ask(request))
    assert max(seen["decode"].requests_ahead) > 1
    assert each(seen, "items_encoded") == {"encoder": 4, "prefill": 0, "decode": 0}
    prompts = sum(response.usage["prompt_tokens"] for response in responses)
    assert each(seen, "prompt_tokens") == {"encoder": 0, "prefill": prompts, "decode": 0}
    assert seen["decode"].staged_bytes == sum(map(kv_bytes, responses))


def all_at_once(stack, requests):
    """Return the responses. Decode's loop stands still until all are prefilled, so that they meet there."""
    with ThreadPoolExecutor(len(requests)) as clients:
        with stack.decode.loop_frozen():
            responses = clients.map(stack.ask, requests)
            until(lambda: stack.prefill.metric("epd_kv_cache_leases") == len(requests), "a lease for each", 120)
        return list(responses)


@BOTH
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_hangs_up_stops_decode_and_the_next_is_served(stack, plain, stream):
    def steps():
        return len(Activity(stack.decode.log()).requests_ahead)

    image, before = noise(f"gpu hangs up {stream}", (112, 112)), steps()
    with watching(stack) as seen, stack.sending(CHAT, short(image, max_tokens=1900, ignore_eos=True, stream=stream)):
        until(lambda: steps() > before + 1, "decode to run ahead")
    assert len(seen["decode"].requests_ahead) < 1900

    request = short("Look once more.", image)
    with watching(stack) as seen:
        stack.ask(request).assert_same_as(plain.ask(request))
    assert each(seen, "items_encoded") == {"encoder": 0, "prefill": 0, "decode": 0}


@BOTH
def test_a_client_that_hangs_up_between_prefill_and_decode_leaves_nothing_held(stack):
    request = short(noise("gpu in between", (112, 112)), "What is this?", max_tokens=1900, ignore_eos=True)
    with watching(stack), stack.decode.loop_frozen(), stack.sending(CHAT, request):
        until(lambda: stack.prefill.metric("epd_kv_cache_leases") == 1, "the lease")


@pytest.mark.stacks("gpu-runner-tp1-tp2")
def test_requests_that_decode_preempts_get_the_same_responses(stack, plain):
    """Two prompts fill decode's 16 blocks, and each response grows into one more."""
    assert sum(process.name().startswith("VLLM::Worker") for process in stack.decode.processes()) == 2

    def request(seed, words):
        image = noise(f"preempted {seed}", (112, 112))  # in the last block, which the other request takes
        return question(seed + " word" * words, image, max_tokens=10, ignore_eos=True)

    bare = plain.ask(request("one", 0)).usage["prompt_tokens"]
    requests = [request(seed, 8 * BLOCK - 6 - bare) for seed in ("one", "two")]
    before = stack.decode.metric("vllm:num_preemptions_total")
    with watching(stack) as seen:
        responses = all_at_once(stack, requests)

    until(lambda: stack.decode.metric("vllm:num_preemptions_total") > before, "a preemption to be counted")
    for response, one in zip(responses, requests, strict=True):
        response.assert_same_as(plain.ask(one))
    assert each(seen, "items_encoded") == {"encoder": 2, "prefill": 0, "decode": 0}
    assert seen["decode"].prompt_tokens > 0, "decode computes what it dropped"
    assert seen["decode"].staged_bytes == 16 * BLOCK_BYTES + 2 * 16 * EMBEDDING_BYTES  # each rank takes the image
