"""Streams that one real engine begins and another continues."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rig.asking import CHAT, MODEL, Response, question
from rig.comparing import assert_same_response, events_of
from rig.images import data_url, noise
from rig.journals import MarkedStream
from rig.stack import TOKEN
from rig.wait import until

COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"
USAGE = {"stream_options": {"include_usage": True}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def saying(text):
    """The model's weights are random, so a grammar has to put the words in its mouth."""
    return {"structured_outputs": {"choice": [text]}}


def chat(*parts, **fields):
    return CHAT, question(*parts or ["Tell me more."], **{"max_tokens": 24, **USAGE, **fields})


def responses(**fields):
    return RESPONSES, {"model": MODEL, "input": "Tell me more.", "temperature": 0, "max_output_tokens": 24, **fields}


def completion(**fields):
    return COMPLETIONS, {"model": MODEL, "prompt": "Once", "temperature": 0, "max_tokens": 24, **USAGE, **fields}


IMAGE = {"type": "input_image", "detail": "auto", "image_url": data_url(noise("continued response"))}
CASES = {
    "image": chat(noise("continued"), "What is this?", top_logprobs=2, return_token_ids=True),
    "seed": chat(temperature=1, seed=7),
    "penalties": chat(frequency_penalty=-0.7, presence_penalty=0.4, repetition_penalty=1.1),
    "min_tokens": chat(min_tokens=9, logit_bias={"2": 100}, stop_token_ids=[2]),
    "split characters": chat(**saying("鱻🦀𠜎 ok"), max_tokens=60),
    "stop string": chat(**saying("one two three four five six"), stop=["three four f"], max_tokens=60),
    "stream interval": chat(stream_interval=3),
    "completion": completion(logprobs=1, **saying("a 🦀 and a 鱻 too"), max_tokens=60),
    "response": responses(input=[{"role": "user", "content": [IMAGE]}]),
}
WITH_TOOLS = {
    "required": chat(tools=TOOLS, tool_choice="required", max_tokens=60, logprobs=False),
    "two calls": chat(**saying(f"{CALL}\n{CALL}"), tools=TOOLS, max_tokens=300, logprobs=False),
    "response": responses(**saying(CALL), tools=[{"type": "function", **WEATHER}], max_output_tokens=200),
}
WITH_REASONING = {
    "reasoning": chat(**saying("Let me see.</think>It is so."), max_tokens=60),
    "hidden reasoning": chat(**saying("Let me see.</think>It is so."), include_reasoning=False, max_tokens=60),
    "response": responses(**saying("Let me see.</think>It is so."), max_output_tokens=60),
}


def details(response):
    """Return what `assert_same_response` leaves out of a stream, and how many different ids and times it has."""
    events = events_of(response)
    choices = [choice for event in events for choice in event.get("choices", [])]
    rows = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
    tokens = [token for row in rows for token in row.get("content", [])]
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    return {
        "reasoning": "".join(choice.get("delta", {}).get("reasoning") or "" for choice in choices),
        "token ids": [token for choice in choices for token in choice.get("token_ids") or []],
        "tokens": [token["token"] for token in tokens] + [text for row in rows for text in row.get("tokens", [])],
        "offsets": [offset for row in rows for offset in row.get("text_offset", [])],
        "logprobs": [token["logprob"] for token in tokens] + [p for row in rows for p in row.get("token_logprobs", [])],
        "finish": [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        "ids": len(set(re.findall(r'"(?:id|item_id|call_id|created|created_at)":("[^"]*"|\d+)', response.text))),
    }


def assert_same_stream(ours, theirs):
    assert_same_response(ours, theirs)
    expected = details(theirs)
    assert details(ours) == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-3)}


def assert_continues_at_any_event(first, second, path, body, every=1):
    whole = MarkedStream(first, path, body)
    assert (whole.status, len(whole.marks) > 2) == (200, True), whole.events
    assert "error" not in events_of(whole.after())[-1]
    # The router passes nothing on before the first token.
    for cut in {*range(3 if path == RESPONSES else 2, len(whole.marks), every), len(whole.marks)}:
        rest = MarkedStream(second, path, body, b"".join(whole.marks[:cut]))
        assert_same_stream(rest.after(*whole.events[:cut]), whole.after())
    return whole.after()


@pytest.mark.stacks("e-p-d")
@pytest.mark.parametrize("case", CASES)
def test_another_engine_continues_a_stream_as_its_own_would_have(stack, case):
    assert_continues_at_any_event(stack.decode, stack.prefill, *CASES[case], every=1 if "char" in case else 4)


@pytest.mark.stacks("e-p-d")
@pytest.mark.parametrize("case", WITH_TOOLS)
def test_a_tool_call_goes_on_under_its_id(stack, case):
    whole = assert_continues_at_any_event(stack.decode, stack.prefill, *WITH_TOOLS[case], every=3)
    assert re.search(r'"tool_calls":\[\{"id"|function_call_arguments.delta', whole.text), whole.text[-1000:]


@pytest.mark.stacks("gpu-runner", "bundled+nixl")
def test_decode_continues_from_prefills_pages_with_a_seed_and_penalties(stack):
    sampling = {"temperature": 1, "seed": 7, "frequency_penalty": -2, "max_tokens": 5, "logprobs": False}
    path, body = chat("Go on from these pages. " * 30, **sampling)
    whole = MarkedStream(stack.prefill, path, body)
    to_prefill = {"max_tokens": 1, "stream_options": None, "kv_transfer_params": {"do_remote_decode": True}}
    ticket = stack.prefill.request(path, body | to_prefill, TOKEN).json()["kv_transfer_params"]
    start = len(stack.decode.log())
    rest = MarkedStream(stack.decode, path, body | {"kv_transfer_params": ticket}, b"".join(whole.marks[:3]))
    assert_same_stream(rest.after(*whole.events[:3]), whole.after())
    assert 1 < stack.decode.tokens_run(start) <= 5


@pytest.mark.stacks("parsers")
@pytest.mark.parametrize("case", WITH_REASONING)
def test_reasoning_goes_on_where_it_was_on_engines_without_a_connector(stack, case):
    whole = assert_continues_at_any_event(*stack.pools["decode"], *WITH_REASONING[case], every=2)
    assert bool(re.search(r'"reasoning":"|reasoning_text.delta', whole.text)) == ("hidden" not in case)


@pytest.mark.stacks("e-p-d")
def test_a_continuation_can_be_continued_and_may_find_its_tokens_in_the_cache(stack):
    """They fill a block past the prompt's end, which vLLM expects only of a request that it has preempted."""
    path, body = chat("Say a lot.", max_tokens=200, ignore_eos=True)
    whole = MarkedStream(stack.decode, path, body)
    cut = len(whole.marks) // 4
    second = MarkedStream(stack.prefill, path, body, b"".join(whole.marks[:cut]))
    third = MarkedStream(stack.decode, path, body, b"".join(whole.marks[:cut] + second.marks))
    assert_same_stream(third.after(*whole.events[:cut], *second.events[: len(second.marks)]), whole.after())


@pytest.mark.stacks("e-p-d")
def test_a_journal_that_does_not_fit_its_request_gets_an_error_and_no_token(stack):
    path, body = chat()
    journal = b"".join(MarkedStream(stack.decode, path, body).marks[:4])
    unfit = [
        (chat("Another prompt.")[1], journal),
        (body | {"max_tokens": 2}, journal),
        (body, journal + b"[0,[[99999999]]]\n"),
        (body, journal + b"[0,[[-1]]]\n"),
        (body, journal + b"[0,[[5]]]\n"),
    ]
    for other, its_journal in unfit:
        events = events_of(MarkedStream(stack.prefill, path, other, its_journal).after())
        assert ["error" in event for event in events] == [True]
    assert MarkedStream(stack.prefill, path, body, b"no journal\n").status == 400
    forged = stack.ask(question("Tell me more.", vllm_xargs={"epd_output": [99999999]}))
    forged.assert_same_as(stack.ask(question("Tell me more.")))


@pytest.mark.stacks("e-p-d")
def test_long_streams_that_share_a_new_image_are_continued_side_by_side(stack):
    """vLLM sends an item to the engine core with the first request, so the shorter replay must not get there first."""
    path, body = chat(noise("of two streams"), "What is this?", max_tokens=200, ignore_eos=True)
    whole = MarkedStream(stack.decode, path, body)
    cuts = len(whole.marks) - 3, 3
    with ThreadPoolExecutor(2) as clients:
        rests = clients.map(lambda cut: MarkedStream(stack.prefill, path, body, b"".join(whole.marks[:cut])), cuts)
        for cut, rest in zip(cuts, rests, strict=True):
            assert_same_stream(rest.after(*whole.events[:cut]), whole.after())


@pytest.mark.last
@pytest.mark.stacks("e-p-d")
def test_the_streams_of_a_killed_engine_go_on_from_their_tokens_and_embeddings(running, plain):
    stack, long = running, {"ignore_eos": True, "stream": True}
    asked = [
        chat(noise("survivor"), "What is this?", max_tokens=150, **long),
        chat(max_tokens=150, temperature=1, seed=3, logprobs=False, **long),
        responses(max_output_tokens=150, **long),
    ]
    generated, forwards = stack.prefill.metric("vllm:generation_tokens_total"), stack.prefill.forwards()
    encoded = stack.encoder.images_seen()
    with ExitStack() as calls:
        streams = [calls.enter_context(stack.sending(*one)).getresponse() for one in asked]
        starts = [b"".join(stream.readline() for _ in range(24)) for stream in streams]
        stack.decode.kill()
        texts = [(start + stream.read()).decode() for start, stream in zip(starts, streams, strict=True)]

    for one, stream, text in zip(asked, streams, texts, strict=True):
        ours, theirs = Response(200, stream.headers, text), plain.request(*one)
        if one[0] == CHAT:  # this engine's cache has another history
            for response in ours, theirs:
                response.text = re.sub(r'"prompt_tokens_details":\{[^{}]*(\{[^}]*\})?\}', '"details":0', response.text)
        assert_same_stream(ours, theirs)
    assert stack.metric("epd_router_migrations_total", reason="connection_lost", outcome="continued") == 3
    until(lambda: not stack.prefill.held(), "the engine that stood in to hold nothing")
    assert 3 < stack.prefill.metric("vllm:generation_tokens_total") - generated <= 3 * (150 - 4)
    assert ((stack.prefill.forwards() - forwards).vision, stack.encoder.images_seen() - encoded) == (0, 1)
    lines = until(lambda: re.findall(r'(?m)\{.*"migrations".*$', stack.run.log("test-router-0"))[-3:], "the log")
    assert {json.loads(line)["engines"]["decode"] for line in lines} == {stack.prefill.pod}
