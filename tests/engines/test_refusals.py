"""A request that a plain server refuses gets the same refusal, and no engine works on it first."""

import pytest

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.routes import LOADED_PATH
from rig.asking import CHAT, MODEL, question
from rig.images import data_url, noise
from rig.paths import HUB_CACHE
from rig.stack import KEY


def images(seed, count):
    return [noise(f"{seed} {number}", (56, 56)) for number in range(count)]


def chat(count, *texts, **fields):
    return lambda seed: (CHAT, question(*images(seed, count), *texts, **fields))


def response(count, **fields):
    def make(seed):
        parts = [{"type": "input_image", "image_url": data_url(one), "detail": "auto"} for one in images(seed, count)]
        return "/v1/responses", {"model": MODEL, "input": [{"role": "user", "content": parts}], **fields}

    return make


REFUSED = {
    "too many images": chat(64),
    "one image too many": chat(3),
    "unknown model": chat(1, model="another"),
    "max_tokens past the context": chat(1, max_tokens=4096),
    "max_tokens past the context, for text": chat(0, "Hello.", max_tokens=4096),
    "long text": chat(2, "word " * 3000),
    "bad option": chat(2, temperature=-1),
    "bad type": chat(2, seed="many"),
    "response with too many images": response(3),
    "response with a long text": response(2, instructions="word " * 3000),
}


@pytest.mark.stacks("e-p-d", "e-pd")
@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_request_is_neither_encoded_nor_prefilled(stack, plain, name):
    path, body = REFUSED[name](f"{name} {stack.recipe.roles}")
    with stack.counting_forwards() as ran:
        ours = stack.request(path, body)
    theirs = plain.request(path, body)
    assert 400 <= ours.status == theirs.status < 500
    assert ours.json()["error"]["message"][:60] == theirs.json()["error"]["message"][:60]
    assert set(ran.values()) == {(0, 0)}


@pytest.mark.stacks("e-p-d", "e-pd")
@pytest.mark.parametrize("make", [chat(2, "Compare."), response(2, max_output_tokens=4)], ids=["chat", "response"])
def test_a_request_that_passes_its_dry_run_is_split(stack, make):
    with stack.counting_forwards() as ran:
        ours = stack.request(*make(f"valid {id(make)} {stack.recipe.roles}"))
    assert (ours.status, ours.headers["x-epd-route"].startswith("encode=remote")) == (200, True)
    assert (ran["encoder"].vision > 0, ran["decode"].vision) == (True, 0)


@pytest.mark.stacks("e-pd", "mooncake+nixl", "smolvlm")
def test_engines_tell_their_weights_to_their_cluster_alone(stack):
    token = ClusterKey(KEY).engine_token()
    (weights,) = {engine.request(LOADED_PATH, token=token).json()["weights"] for engine in stack.engines.values()}
    commit = stack.decode.request(LOADED_PATH, token=token).json()["commit"]
    is_local = str(stack.recipe.model.name).startswith("/")
    assert len(weights) == 32  # offline, vLLM loads a hub model from its snapshot's folder
    cached = HUB_CACHE / f"models--{str(stack.recipe.model.name).replace('/', '--')}" / "refs" / "main"
    assert commit == (None if is_local else cached.read_text())
    assert "found no commit" not in stack.run.output
    assert stack.decode.request(LOADED_PATH).status == 401
