"""The routes beside chat: completions, responses, tokenizing and transcriptions."""

import json

import aiohttp
import pytest

from rig.stand_in_engine import ABORTED, event

RESPONSES, TRANSCRIPTIONS = "/v1/responses", "/v1/audio/transcriptions"
DATA = "data:image/png;base64,QUJD"
IMAGE = {"type": "input_image", "image_url": DATA, "detail": "low"}
OPENING = [{"type": "response.created"}, {"type": "response.in_progress"}]
DELTA = {"type": "response.output_text.delta", "delta": "event: response.completed\n"}
REPORTED = {"kv_transfer_params": {"epd_report": {"bytes": 1}}}


def asking(*parts, **fields):
    return {"model": "qwen", "input": [{"role": "user", "content": list(parts)}] if parts else "hello", **fields}


def events_of(response):
    return [json.loads(event.partition(b"data: ")[2]) for event in response.body.split(b"\n\n")[:-1]]


@pytest.mark.parametrize(
    ("fields", "route"),
    [
        *(({"prompt": prompt}, "remote") for prompt in ("text", ["text"], [1, 2, 3], [[1, 2, 3]])),
        *(({"prompt": prompt}, "local") for prompt in (["one", "two"], [[1], [2]])),
        *(({"prompt": "text", **more}, "local") for more in ({"echo": True}, {"n": 2})),
    ],
)
async def test_a_completion_is_split_only_if_it_is_one_sequence(stack, fields, route):
    response = await stack.request("POST", "/v1/completions", json=fields | {"logprobs": 2, "max_tokens": 9})
    assert (response.route, stack.decode.paths) == (f"encode=none,prefill={route}", ["/v1/completions"])
    assert (fields | {"logprobs": 2, "max_tokens": 9}).items() <= stack.decode.calls[0].items()
    assert [(call["max_tokens"], "logprobs" in call) for call in stack.prefill.calls] == [(1, False)] * (
        route == "remote"
    )


async def test_a_response_has_its_images_encoded_remotely_and_is_capped_at_prefill(stack):
    body = asking(IMAGE, max_output_tokens=500, store=True)
    body["input"].append({"type": "function_call_output", "call_id": "c", "output": [IMAGE | {"uuid": "mine"}]})
    response = await stack.request("POST", RESPONSES, json=body)
    assert (response.json["output"][0]["content"][0]["text"], response.route) == (
        "decode",
        "encode=remote,prefill=remote",
    )
    assert [engine.paths for engine in stack.engines] == [["/v1/chat/completions"], [RESPONSES], [RESPONSES]]
    metadata = {"image_embeds": {"image_grid_thw": [1, 4, 4]}, "uuid": stack.encoder.parts[0]["uuid"]}
    for engine, limit in (stack.prefill, 1), (stack.decode, 500):
        (call,) = engine.calls
        assert (
            call["input"][0]["content"]
            == call["input"][1]["output"]
            == [{"type": "input_image", "detail": "low", **metadata}]
        )
        assert (call["max_output_tokens"], call["store"]) == (limit, False)


@pytest.mark.parametrize("fields", [{"truncation": "auto"}, {"tools": [{"type": "code_interpreter"}]}])
async def test_a_response_that_cannot_be_split_goes_whole_with_its_bytes(stack, fields):
    assert (await stack.request("POST", RESPONSES, json=asking(IMAGE, **fields))).route == "encode=local,prefill=local"
    assert IMAGE.items() < stack.decode.calls[0]["input"][0]["content"][0].items()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", RESPONSES, asking(previous_response_id="resp_1"), 404, "another pod"),
        ("POST", RESPONSES, asking(background=True), 400, "another pod"),
        ("GET", f"{RESPONSES}/resp_1", None, 404, "another pod"),
        ("POST", f"{RESPONSES}/resp_1/cancel", None, 404, "another pod"),
        ("POST", "/v1/load_lora_adapter", {}, 404, "--lora-modules"),
        ("POST", RESPONSES, asking({"type": "input_image", "image_embeds": "AAAA", "uuid": "a"}), 400, "Embeddings"),
        (
            "POST",
            RESPONSES,
            asking({"type": "input_text", "video_url": "http://127.0.0.1/", "uuid": "a"}),
            400,
            "allowed",
        ),
        ("POST", RESPONSES, {"input": [7]}, 400, "object"),
        ("POST", "/v1/completions", {"prompt_embeds": "AAAA"}, 400, "Embeddings"),
        ("POST", "/tokenize", {"messages": [{"content": [{"image_url": "http://127.0.0.1/"}]}]}, 400, "allowedHosts"),
        ("POST", TRANSCRIPTIONS, {}, 400, "multipart/form-data"),
    ],
)
async def test_what_cannot_work_or_is_not_allowed_is_refused_with_the_reason(stack, method, path, body, status, words):
    response = await stack.request(method, path, json=body)
    assert (response.status, words in response.error) == (status, True)
    assert not any(engine.calls for engine in stack.engines)


async def test_a_streamed_response_is_relayed_without_its_transfer_parameters(stack):
    stack.decode.stream(*OPENING, DELTA, {"type": "response.completed", "response": stack.response("Hi", **REPORTED)})
    events = events_of(await stack.request("POST", RESPONSES, json=asking(stream=True)))
    assert events[:3] == [*OPENING, DELTA]
    assert events[3:] == [{"type": "response.completed", "response": stack.response("Hi", kv_transfer_params=None)}]


@pytest.mark.parametrize("ending", ["die", b"event: error\n" + event(ABORTED)], ids=["dies", "aborts"])
async def test_a_streamed_response_that_is_cut_short_ends_in_an_error_event(stack, ending):
    stack.decode.stream(*OPENING, DELTA, ending)
    *sent, error = events_of(await stack.request("POST", RESPONSES, json=asking(stream=True)))
    assert (sent, error["type"], error["sequence_number"], error["error"]["code"]) == (
        [*OPENING, DELTA],
        "error",
        3,
        502,
    )


async def test_a_streamed_response_that_loses_an_item_is_retried_with_its_bytes(start):
    stack = await start("encoder", "decode")
    stack.decode.stream(*OPENING, "die")
    response = await stack.request("POST", RESPONSES, json=asking(IMAGE))
    assert (response.status, response.route) == (200, "encode=fallback,prefill=local")


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})])
async def test_tokenizing_takes_one_engine(stack, path, body):
    stack.decode.respond(count=1)
    response = await stack.request("POST", path, json=body)
    assert (response.json, response.route) == ({"count": 1}, "encode=none,prefill=none")
    assert (stack.decode.calls, stack.prefill.calls) == ([body], [])


def form(sound, **fields):
    data = aiohttp.FormData(fields)
    data.add_field("file", sound, filename='a "b".wav', content_type="audio/wav")
    return data


async def test_a_sound_goes_whole_to_one_engine_and_is_sent_again_if_that_fails(stack):
    sound, options = bytes(range(256)) * 4000 + b"\r\n--", {"kv_transfer_params": "x", "kept": 1}
    stack.decode.refuse(500)
    heard = []

    async def listen(request):
        fields = await request.post()
        heard.append((fields["file"].file.read(), fields["language"], json.loads(fields["vllm_xargs"])))
        return aiohttp.web.json_response({"text": "Hello"})

    stack.prefill.faults.append(listen)
    response = await stack.request(
        "POST", TRANSCRIPTIONS, data=form(sound, language="é", vllm_xargs=json.dumps(options))
    )
    assert (response.json, heard) == ({"text": "Hello"}, [(sound, "é", {"kept": 1})])
    assert stack.decode.paths == [TRANSCRIPTIONS]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"data": b"--a\r\nbroken", "headers": {"Content-Type": "multipart/form-data; boundary=a"}}, 400),
        ({"data": b"", "headers": {"Content-Type": "multipart/form-data"}}, 400),
        ({"data": lambda: form(b"sound", vllm_xargs="[")}, 400),
        ({"data": lambda: form(bytes(20_000)), "chunked": True}, 413),
    ],
)
async def test_a_bad_form_is_refused(start, options, status):
    stack = await start("decode", limits={"max_body_size": 10_000})
    data = options["data"]() if callable(options["data"]) else options["data"]
    assert (await stack.request("POST", TRANSCRIPTIONS, **options | {"data": data})).status == status
    assert (stack.decode.calls, await stack.metric("epd_router_held_bytes")) == ([], 0)
