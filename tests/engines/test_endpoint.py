"""The endpoint around the responses: models, errors, who may call, and an engine that dies."""

import pytest

from rig.asking import CHAT, MODEL, question
from rig.images import noise
from rig.sockets import listening
from rig.stack import TOKEN


def test_the_served_model_is_listed(stack):
    assert [(model["id"], model["max_model_len"]) for model in stack.request("/v1/models").json()["data"]] == [
        (MODEL, 2048)
    ]


@pytest.mark.stacks("e-p-d", "e-pd", "tp1-tp2", "d", "mooncake", "mooncake+nixl")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("asked", "status"),
    [
        pytest.param(question(noise("lost"), "Hello", model="another"), 404, id="unknown-model"),
        pytest.param(question("word " * 3000), 400, id="prompt-too-long"),
        # Prefill is asked for one token, so only decode can refuse this, and prefill's pages must come back.
        pytest.param(question(noise("refused"), "Hello", max_tokens=5000), 400, id="response-too-long"),
    ],
)
def test_an_engines_error_is_passed_on(stack, plain, asked, status, stream):
    ours, theirs = (server.request(CHAT, asked | {"stream": stream}) for server in (stack, plain))
    assert (ours.status, theirs.status) == (status, status)
    assert ours.json() == theirs.json()


@pytest.mark.stacks("e-p-d", "d")
def test_engines_serve_only_callers_with_the_key(stack):
    for pod in stack.engines.values():
        assert pod.request(CHAT, question("Hello")).status == 401
        assert pod.request("/invocations", question("Hello")).status == 401
        assert pod.request("/v1/models", token="wrong").status == 401
        assert pod.request("/v1/models", token=TOKEN).status == 200
        assert pod.request("/health").status == 200


@pytest.mark.stacks("e-p-d", "d")
def test_a_scraper_that_reaches_an_engine_gets_only_its_health_and_metrics(stack):
    for pod in stack.engines.values():
        routes = pod.request("/openapi.json", token=TOKEN).json()["paths"]
        assert CHAT in routes
        paths = {*routes, "/openapi.json", "/docs", "/metrics/", "/metrics/../v1/models", "/health/../v1/models"}
        assert {path for path in paths if pod.request(path).status != 401} == {"/health", "/metrics"}


@pytest.mark.stacks("e-p-d", "e-pd", "tp1-tp2", "d", "smolvlm")
def test_nothing_listens_beyond_loopback(stack):
    sockets = {one for process in stack.processes() for one in listening(process)}
    assert len(sockets) > len(stack.engines)
    assert [(address, port) for address, port in sockets if not address.is_loopback] == []


@pytest.mark.stacks("d")
def test_a_killed_engine_comes_back_and_serves(stack, plain):
    asked = question(noise("restart"), "What is this?")
    with stack.decode.killed():
        assert stack.request(CHAT, asked).status == 503
    stack.ask(asked).assert_same_as(plain.ask(asked))
