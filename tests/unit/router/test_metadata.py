"""Prefill and decode get an item's metadata only where it is known to be complete, and otherwise its bytes."""

import pytest

OFFER = {"lease": "l", "peer": {"host": "127.0.0.1", "control": 1, "data": 2}, "size": 1}
GRID = [2, 4, 4]


def part(modality):
    return {"type": f"{modality}_url", f"{modality}_url": {"url": f"data:{modality}/any;base64,AAAA"}}


def entry(modality, **metadata):
    return {"modality": modality, "metadata": metadata, "epd": OFFER}


@pytest.mark.parametrize(
    ("modality", "metadata"),
    [
        ("image", {"image_grid_thw": [1, 4, 4]}),
        ("video", {"video_grid_thw": GRID, "timestamps": [0.0, 1.25]}),
        ("audio", {"audio_num_tokens": [7]}),
    ],
)
async def test_complete_metadata_replaces_the_bytes(stack, modality, metadata):
    stack.encoder.metadata = metadata
    await stack.ask(part(modality))
    kind, uuid = f"{modality}_embeds", stack.encoder.parts[0]["uuid"]
    assert stack.prefill.parts == stack.decode.parts == [{"type": kind, kind: metadata, "uuid": uuid}]


@pytest.mark.parametrize(
    ("modality", "entries"),
    [
        pytest.param("video", [entry("video", video_grid_thw=GRID)], id="no timing"),
        pytest.param("video", [entry("video", video_image_sizes=[[56, 56], [56, 56]])], id="frame sizes"),
        pytest.param("image", [entry("image", image_sizes=[56, 56])], id="no slice sizes"),
        pytest.param("image", [entry("image", unheard_of=[1])], id="unknown field"),
        pytest.param("image", [entry("image", image_grid_thw=GRID, unheard_of=[1])], id="one field more"),
        pytest.param("video", [entry("video", timestamps=[0.0])], id="one field less"),
        pytest.param("video", [entry("video", image_grid_thw=GRID)], id="fields of another modality"),
        pytest.param("video", [entry("image", video_grid_thw=GRID, timestamps=[0, 1])], id="another modality"),
        pytest.param(
            "video",
            [entry("audio", audio_num_tokens=[7]), entry("video", video_grid_thw=GRID, timestamps=[0, 1])],
            id="with sound",
        ),
    ],
)
async def test_other_metadata_leaves_the_bytes_and_the_embeddings_still_come_from_the_encoder(stack, modality, entries):
    offered = {f"item {index}": one for index, one in enumerate(entries)}
    stack.encoder.respond(ec_transfer_params=offered)
    for opening, route in ("First.", "encode=remote"), ("Again.", "encode=cached"):
        assert (await stack.ask(part(modality), {"type": "text", "text": opening})).route.startswith(route)
        for engine in stack.prefill, stack.decode:
            assert engine.parts[:1] == stack.encoder.parts
            assert offered.keys() <= engine.calls[-1]["ec_transfer_params"].keys()


async def test_an_image_keeps_its_bytes_beside_a_video_that_does(stack):
    await stack.ask(part("image"))
    assert stack.decode.parts[0]["type"] == "image_embeds"
    stack.encoder.metadata = {"video_grid_thw": GRID}
    await stack.ask(part("image"), part("video"))
    for engine in stack.prefill, stack.decode:
        assert [one["type"] for one in engine.parts] == ["image_url", "video_url"]


async def test_an_engine_that_fails_with_a_videos_bytes_in_hand_has_not_lost_the_item(stack):
    stack.encoder.metadata = {"video_grid_thw": GRID}
    stack.prefill.refuse(500)
    assert (await stack.ask(part("video"))).route == "encode=remote,prefill=fallback"
