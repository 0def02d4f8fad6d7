"""What vLLM takes on at once, with the flags and variables that the operator renders."""

import base64

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.image import ALLOWED_IMAGE_FORMATS
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO
from vllm.usage.usage_lib import UsageContext

from epd_operator.render import render
from epd_operator.render.pool import engine_args
from epd_operator.validation.validate import validate
from epd_router.media.pillow_worker import IMAGE_FORMATS
from rig.engine import TINY_QWEN
from rig.images import video
from rig.scripted_cluster import Image
from rig.scripted_config import FULL, cache_config, plain_attention
from rig.scripted_engine import ScriptedEngine
from rig.scripted_model import WIDTH
from rig.vllm_parser import parse

PHOTO_TOKENS = (4032 // 28) * (3024 // 28)
# Those of Qwen2.5-VL-7B, which decide the largest item.
REAL_LIMITS = [
    '--hf-overrides={"text_config": {"max_position_embeddings": 128000}}',
    '--mm-processor-kwargs={"max_pixels": 12845056, "min_pixels": 3136}',
]


def cluster_of(**spec):
    spec = {"model": {"name": TINY_QWEN, "dtype": "float32"}, "encoder": {}, "decode": {}, **spec}
    resource = {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "qwen"}, "spec": spec}
    return validate(resource).cluster


@pytest.fixture(scope="module")
def encoder_config():
    spec = cluster_of(engine={"accelerator": "nvidia", "args": REAL_LIMITS}).spec
    args = parse(engine_args(spec, "encoder", "f"))
    args.model = args.model_tag
    config = EngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    config.scheduler_config.enable_chunked_prefill = False  # as the engine core does when there is no KV cache
    config.ec_transfer_config.mm_encoder_output_widths = dict.fromkeys(("image", "video"), WIDTH)
    config.cache_config.kv_cache_layout = "LBNHC"
    return config


def steps_for(cluster, config, items):
    """Have a real scheduler encode the items, and return the tokens that it gives the encoder in each step."""
    config.scheduler_config.async_scheduling = cluster.asynchronous
    cache = cache_config(config, blocks=1, spec=plain_attention(1), managers=FULL)
    cluster.engines.append(encoder := ScriptedEngine(config, cache, total_heads=1))
    # An encoder runs no language model, and the scripted one would take a second for each step of a long video.
    encoder.ranks[0].model.gather = encoder.ranks[0].model.forward = lambda *_: None
    steps, schedule = [], encoder.scheduler.schedule
    requests = [encoder.add(cluster.request([1], item, [2], max_tokens=1)) for item in items(encoder.scheduler)]
    sizes = {request.request_id: request.get_num_encoder_embeds(0) for request in requests}

    def recorded():
        step = schedule()
        steps.append([sizes[name] for name in step.scheduled_encoder_inputs])
        return step

    encoder.scheduler.schedule = recorded
    for request in requests:
        (entry,) = cluster.finish(encoder, request).ec_transfer_params.values()
        assert entry["epd"]["size"] == sizes[request.request_id] * WIDTH * 4
    encoder.end_leases()
    return [step for step in steps if step]


def test_an_encoder_takes_at_most_two_large_images_in_a_step(cluster, encoder_config):
    photos = [Image(f"photo {index}", PHOTO_TOKENS) for index in range(7)]
    assert steps_for(cluster, encoder_config, lambda _: photos) == [[PHOTO_TOKENS] * 2, *[[PHOTO_TOKENS]] * 5]


def test_an_encoder_takes_small_images_together_and_the_longest_video_whole(cluster, encoder_config):
    def items(scheduler):
        longest = Image("video", scheduler.encoder_cache_manager.cache_size, "video")
        return [*(Image(f"small {index}", 256) for index in range(8)), longest, Image("photo", PHOTO_TOKENS)]

    steps = steps_for(cluster, encoder_config, items)
    assert steps == [[*[256] * 8, PHOTO_TOKENS], [114688]]


def test_the_router_knows_the_image_formats_that_vllm_does():
    assert IMAGE_FORMATS == ALLOWED_IMAGE_FORMATS


def test_an_engine_refuses_a_video_whose_frames_are_past_the_routers_limit(monkeypatch):
    def load(size):
        return VideoMediaIO(ImageMediaIO()).load_bytes(base64.b64decode(video(1, 2, size).partition(",")[2])).media[0]

    children = render(cluster_of(prefill={}, router={"limits": {"maxImagePixels": 112 * 112}}), "runtime:1")
    pods = [child["spec"]["template"]["spec"] for child in children if child["kind"] == "Deployment"]
    engines = [container for pod in pods for container in pod["containers"] if container["name"] == "vllm"]
    assert len(engines) == 3
    for engine in engines:
        with monkeypatch.context() as pod:
            for variable in engine["env"]:
                if variable["name"].startswith("VLLM_MAX_"):
                    pod.setenv(variable["name"], variable["value"])
            assert load((112, 112)).shape == (2, 112, 112, 3)
            with pytest.raises(ValueError, match="128x112"):
                load((128, 112))
