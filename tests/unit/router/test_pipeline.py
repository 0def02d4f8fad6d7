import asyncio
import re

import pytest

from rig.wait import eventually

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@streamed_or_not
@pytest.mark.parametrize(
    ("roles", "route"),
    [
        (("encoder", "prefill", "decode"), "encode=remote,prefill=remote"),
        (("encoder", "decode"), "encode=remote,prefill=local"),
        (("prefill", "decode"), "encode=local,prefill=remote"),
        (("decode",), "encode=local,prefill=local"),
    ],
)
async def test_each_pool_is_called_once_and_decode_responds(start, roles, route, stream):
    stack = await start(*roles)
    response = await stack.ask(stack.image(), stream=stream)
    assert (response.status, response.text, response.route) == (200, "decode", route)
    assert [len(engine.calls) for engine in stack.engines] == [1] * len(roles)
    assert stack.released_by("prefill") == []
    assert stack.released_by("encoder") == ["encoder/1"] * ("encoder" in roles)


async def test_text_skips_the_encoder(stack):
    assert (await stack.ask()).route == "encode=none,prefill=remote"
    assert stack.encoder.calls == []


async def test_prefill_makes_one_token_and_decode_gets_the_original_fields(stack):
    fields = {
        "max_completion_tokens": 500,
        "min_tokens": 100,
        "logprobs": True,
        "top_logprobs": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    shared = {"tools": [{"type": "function"}], "not_yet_invented": {"big": 2**70}}
    await stack.ask(**fields, **shared)
    handoff = {"kv_transfer_params": {"do_remote_decode": True}}
    assert stack.prefill.calls == [stack.chat(max_tokens=1, stream=False, **shared, **handoff)]
    ticket = stack.decode.calls[0].pop("kv_transfer_params")
    assert stack.decode.calls == [stack.chat(**fields, **shared)]
    assert ticket["epd"]["lease"] == "prefill/1"
    assert ticket["remote_prefill_cached_tokens"] == 3


@pytest.mark.parametrize(
    "fields",
    [{"n": 3}, {"prompt_logprobs": 0}, {"echo": True}, {"use_beam_search": True}, {"truncate_prompt_tokens": -1}],
)
async def test_what_cannot_be_split_goes_whole_to_one_engine(start, fields):
    stack = await start(fallback={"encode": False, "prefill": False})
    response = await stack.ask(stack.image(), **fields)
    assert (response.text, response.route) == ("decode", "encode=local,prefill=local")
    assert stack.encoder.calls == stack.prefill.calls == []
    assert stack.decode.parts[0]["type"] == "image_url"


@pytest.mark.parametrize("option", ["fps", "num_frames", "second_per_grid_ts"])
async def test_videos_with_an_option_each_stay_together(stack, option):
    videos = [{"video_url": f"data:video/mp4;base64,{data}"} for data in ("AAAA", "BBBB")]
    assert (await stack.ask(*videos, mm_processor_kwargs={option: [1, 2]})).route == "encode=local,prefill=local"
    assert (await stack.ask(*videos, mm_processor_kwargs={option: 1})).route == "encode=remote,prefill=remote"


async def test_metadata_replaces_the_bytes_when_the_encoder_returns_it(stack):
    await stack.ask(stack.image())
    uuid = stack.encoder.parts[0]["uuid"]
    for engine in (stack.prefill, stack.decode):
        assert engine.parts == [{"type": "image_embeds", "image_embeds": {"image_grid_thw": [1, 4, 4]}, "uuid": uuid}]
        assert engine.calls[0]["ec_transfer_params"][f"uuid:{uuid}"]["epd"]["lease"] == "encoder/1"


async def test_without_metadata_the_bytes_go_on_under_the_same_uuid(stack):
    stack.encoder.metadata = {}
    response = await stack.ask(stack.image())
    assert response.route == "encode=remote,prefill=remote"
    assert stack.encoder.parts == stack.prefill.parts == stack.decode.parts
    assert stack.decode.parts[0]["image_url"] == stack.image()["image_url"]


async def test_distinct_items_are_encoded_in_parallel_and_repeats_once(stack):
    stack.encoder.pause()
    stack.encoder.pause()
    asking = asyncio.create_task(stack.ask(stack.image(b"A"), stack.image(b"B"), stack.image(b"A")))
    await eventually(lambda: len(stack.encoder.calls) == 2, "both items on the encoder")
    stack.encoder.resume.set()
    await asking
    first, second, third = (part["uuid"] for part in stack.decode.parts)
    assert first == third != second
    assert len(stack.encoder.calls) == 2


async def test_reports_become_timings_and_stay_out_of_the_response(stack):
    response = await stack.ask(stack.image())
    assert response.json["kv_transfer_params"] is response.json["ec_transfer_params"] is None
    assert re.fullmatch(
        r"encode;dur=[\d.]+, prefill;dur=[\d.]+, decode;dur=[\d.]+, "
        r'embeddings;dur=2.0;desc="64 bytes", kv;dur=2.0;desc="64 bytes"',
        response.headers["Server-Timing"],
    )
    assert await stack.metric("epd_router_stage_seconds_count") == 3
    assert await stack.metric("epd_router_requests_total", status="200") == 1


async def test_an_item_always_goes_to_the_same_encoder(start):
    stack = await start("encoder", "encoder2", "decode")
    for number in [*range(20)] * 2:
        await stack.ask(stack.image(b"%d" % number))
    first, second = (
        {call["messages"][0]["content"][0]["uuid"] for call in engine.calls} for engine in stack.engines[:2]
    )
    assert first and second and len(first) + len(second) == 20


async def test_requests_go_to_the_engine_with_the_fewest_in_flight(start):
    stack = await start("decode", "decode2", "decode3")
    for engine in stack.engines * 3:
        engine.pause()
    asking = asyncio.gather(*(stack.ask() for _ in range(9)))
    await eventually(lambda: sum(len(engine.calls) for engine in stack.engines) == 9, "all requests")
    assert [len(engine.calls) for engine in stack.engines] == [3, 3, 3]
    for engine in stack.engines:
        engine.resume.set()
    await asking


async def test_only_pods_of_one_fingerprint_are_joined(start):
    stack = await start(
        "encoder", "encoder2", "prefill", "decode", "decode2", fingerprints={"encoder2": "new", "decode2": "new"}
    )
    assert {(await stack.ask(stack.image(b"%d" % number))).text for number in range(8)} == {"decode"}
    assert stack.encoder2.calls == []
    stack.remove("decode")
    response = await stack.ask(stack.image())
    assert (response.text, response.route) == ("decode2", "encode=remote,prefill=fallback")
    assert (len(stack.encoder.calls), len(stack.encoder2.calls), len(stack.prefill.calls)) == (8, 1, 8)
