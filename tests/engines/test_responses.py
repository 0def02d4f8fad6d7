"""Every topology responds as one plain server does, with each stage's work done by its own pool and by no other."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.asking import question
from rig.engine import Forwards
from rig.images import circle, noise, served

ON_THE_TINY_MODEL = pytest.mark.stacks("e-p-d", "e-pd", "tp1-tp2", "d", "mooncake", "mooncake+nixl")


def shares(stack, vision):
    """The forwards that each engine should run for one request."""
    looks = stack.encoder or stack.prefill or stack.decode
    reads = stack.prefill or stack.decode
    return {role: Forwards(vision * (pod is looks), int(pod is reads)) for role, pod in stack.engines.items()}


def route(stack, images=True):
    encode = "remote" if stack.encoder else "local"
    return {"encode": encode if images else "none", "prefill": "remote" if stack.prefill else "local"}


@pytest.mark.stacks(*ON_THE_TINY_MODEL.args, "tp2-dp2", "mooncake+bundled", "bundled+nixl", "smolvlm")
@pytest.mark.parametrize("how", ["ask", "stream"])
def test_an_image_gets_a_plain_servers_response(stack, plain, how):
    asked = question(noise(how), "What is this?")
    with stack.counting_forwards() as ran:
        response = getattr(stack, how)(asked)
    response.assert_same_as(plain.ask(asked))
    assert ran == shares(stack, vision=1)
    assert response.route == route(stack)


def test_text_alone_skips_the_encoder(stack, plain):
    asked = question("Name a river, and say where it rises.")
    with stack.counting_forwards() as ran:
        response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert ran == shares(stack, vision=0)
    assert response.route == route(stack, images=False)


def test_two_images_side_by_side_keep_their_order(stack, plain):
    square, wide = noise("square"), noise("wide", (336, 112))
    asked, swapped = question(square, wide, "Compare them."), question(wide, square, "Compare them.")
    with stack.counting_forwards() as ran:
        response, other = stack.ask(asked), stack.ask(swapped)
    response.assert_same_as(plain.ask(asked))
    other.assert_same_as(plain.ask(swapped))
    assert response.logprobs != pytest.approx(other.logprobs, abs=1e-3), "the comparison is blind to the images"
    # Two images may share one run of the vision tower.
    assert {role: (count.vision > 0, count.prefill) for role, count in ran.items()} == {
        role: (count.vision > 0, 2 * count.prefill) for role, count in shares(stack, vision=1).items()
    }


def test_a_known_image_is_not_encoded_again(stack, plain):
    image = noise("known")
    stack.ask(question(image, "What is this?"))
    # Text in front keeps the prefix cache from standing in for the embeddings.
    asked = question("Look once more.", image)
    with stack.counting_forwards() as ran:
        response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert ran == shares(stack, vision=0)


@ON_THE_TINY_MODEL
def test_one_image_twice_in_a_request_is_encoded_once(stack, plain):
    asked = question(noise("twice"), "and", noise("twice"))
    with stack.counting_forwards() as ran:
        response = stack.ask(asked)
    response.assert_same_as(plain.ask(asked))
    assert ran == shares(stack, vision=1)


@ON_THE_TINY_MODEL
def test_a_repeated_request_gets_the_same_response_and_true_cache_counts(stack, plain):
    asked = question(noise("repeated"), "What is this?")
    for _ in range(2):
        with stack.counting_forwards() as ran:
            response = stack.ask(asked)
        response.assert_same_as(plain.ask(asked))
    assert ran == shares(stack, vision=0)
    assert response.usage["prompt_tokens_details"]["cached_tokens"] == 256


@pytest.mark.stacks("e-p-d", "e-pd", "tp1-tp2", "d")
def test_an_image_by_url_is_downloaded_once(stack, plain):
    with served(noise("url")) as (url, downloads), stack.counting_forwards() as ran:
        response = stack.ask(question(url, "What is this?"))
    response.assert_same_as(plain.ask(question(noise("url"), "What is this?")))
    assert ran == shares(stack, vision=1)
    assert len(downloads) == 1


@pytest.mark.stacks("e-p-d", "mooncake", "mooncake+nixl")
def test_requests_at_once_each_get_their_own_response(stack, plain):
    asked = [question(noise(f"crowd {index % 6}"), f"Question {index}?") for index in range(12)]
    with stack.counting_forwards() as ran, ThreadPoolExecutor(len(asked)) as clients:
        responses = list(clients.map(stack.ask, asked))
    for response, one in zip(responses, asked, strict=True):
        response.assert_same_as(plain.ask(one))
        assert response.route in (route(stack), route(stack) | {"encode": "cached"})
    assert [role for role, count in ran.items() if count.vision] == ["encoder"]


@pytest.mark.stacks("smolvlm")
def test_a_trained_model_sees_what_is_in_the_image(stack):
    assert "red" in stack.ask(question(circle("red"), "What colour is the circle?")).text.lower()
