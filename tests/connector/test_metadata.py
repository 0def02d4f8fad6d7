"""Judges the metadata that each model in vLLM's registry declares, and tries some of it on vLLM's own processors.

Metadata is complete if it has all that a model reads from a processed item outside its tower: in the processor's
`_get_prompt_updates` and `_maybe_apply_prompt_updates`, and in the model's `get_mrope_input_positions`. The processor
must also add no field to it, or vLLM takes the item for one that it can encode, and dies if the embeddings are lost.
"""

import json
import os
import subprocess
import sys

import pytest
import transformers
from vllm.config import ECTransferConfig
from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver, collect_ec_item_metadata
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_cls
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import argsort_mm_positions
from vllm.renderers import ChatParams, renderer_from_config

from epd_router.api.parts import read_part
from epd_router.media.items import Item
from epd_router.state import encodings
from epd_router.state.encodings import Encoding, Media
from rig.asking import question
from rig.engine import TINY_QWEN
from rig.images import frame_list, noise, video
from rig.paths import CHECKOUT

pytestmark = pytest.mark.full

COMPLETE_FOR = {
    # The placeholder's length and M-RoPE follow from the grid. `patch_positions` goes to LLaVA-OneVision-2's tower.
    ("image", "image_grid_thw"): """
        Alpamayo2Super BailingMoeV3VL ClefFlashForJointSchema ClefOmniForJointSchema ColQwen3 ColQwen3_5 Cosmos3
        Cosmos3Edge D3ForSequenceClassification DotsOCRForCausalLM Exaone4_5_ Glm4v Glm4vMoe Glm5Next GlmOcr
        HYV4FlashVL InternS1Pro InternS2Mobius InternS2Preview JinaVLForRanking Lfm3Omni Lfm3Vl LlavaOnevision2
        MiMoV2OmniForCausalLM OpenCUA OpsColQwen3Model Qwen2VL Qwen2_5OmniThinker Qwen2_5_VL Qwen3OmniMoeThinker
        Qwen3VL Qwen3VLMoe Qwen3VLNemotronEmbedModel Qwen3_5 Qwen3_5ForSlotDecision Qwen3_5Moe Qwen4Exp
    """,
    # `vit_grid` and `types` go to the tower.
    ("image", "llm_grid"): "DeepseekV41ForCausalLM",
    # Time is in the prompt's text. LFM3-Omni needs frame indices only for a video with sound, which keeps its bytes.
    ("video", "timestamps video_grid_thw"): """
        Alpamayo2Super ClefFlashForJointSchema Cosmos3 Cosmos3Edge D3ForSequenceClassification Glm4v Glm4vMoe Glm5Next
        GlmOcr InternS1Pro InternS2Mobius InternS2Preview Lfm3Omni Lfm3Vl Qwen3VL Qwen3VLMoe Qwen3_5
        Qwen3_5ForSlotDecision Qwen3_5Moe Qwen4Exp
    """,
    # A request's `second_per_grid_ts` is already in the timestamps.
    ("video", "video_grid_thw video_timestamps"): "HYV4FlashVL",
    # The placeholder is that many equal tokens.
    ("audio", "audio_num_tokens"): "AudioFlamingo3 Qwen2Audio UltravoxModel",
    # The placeholder's length and M-RoPE follow from it.
    ("audio", "audio_feature_lengths"): """
        ClefOmniForJointSchema Qwen2_5OmniThinker Qwen3OmniMoeThinker
    """,
}
INCOMPLETE_FOR = {
    ("image", "image_sizes"): {
        "MiniCPMV4_7": "without tgt_sizes it uses sequential positions",
        "MiniCPMOcr": "without tgt_sizes it makes another placeholder",
        "MiniCPMO": "its parser refuses metadata without embeddings",
        "KimiK3": "its parser adds image_num_tokens",
    },
    ("video", "video_grid_thw"): {
        "Qwen2_5_VL": "without second_per_grid_ts it assumes one second",
        "BailingMoeV3VL": "without video_prompt_ids the prompt has no timestamps",
    },
    ("video", "second_per_grid_ts video_grid_thw"): {
        "Qwen2_5OmniThinker": "its processor adds use_audio_in_video",
        "Qwen3OmniMoeThinker": "its processor adds use_audio_in_video",
    },
    ("video", "video_image_sizes"): {
        "MiniCPMV": "a size for each frame cannot be sent as a flat list",
        "MiniCPMV4_7": "without video_tgt_sizes it uses sequential positions",
    },
}


def test_the_router_trusts_only_metadata_that_is_judged_complete_for_every_model_that_declares_it():
    command, environment = [sys.executable, "-m", "rig.declared_metadata"], {"PYTHONPATH": str(CHECKOUT / "tests")}
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    survey, trusted, distrusted = json.loads(run.stdout.splitlines()[-1]), {}, {}
    assert not survey["unknown"], "these models cannot be imported here, and may declare metadata"
    for model, modality, fields in survey["declared"]:
        models = trusted if encodings.is_complete(modality, fields) else distrusted
        models.setdefault((modality, " ".join(fields)), set()).add(model.removesuffix("ForConditionalGeneration"))
    assert trusted == {fields: set(models.split()) for fields, models in COMPLETE_FOR.items()}
    assert len(trusted) == len(encodings.COMPLETE), "the router trusts fields that no model declares"
    for fields, models in INCOMPLETE_FOR.items():
        assert models.keys() <= distrusted.get(fields, set())


class Frontend:
    """What an engine makes of a request before its model runs. It needs no weights."""

    def __init__(self, folder):
        consumer = ECTransferConfig(ec_role="ec_consumer", ec_connector="ECExampleConnector")
        options = {"dtype": "float32", "max_model_len": 2048, "enforce_eager": True, "mm_processor_cache_gb": 0}
        config = EngineArgs(model=str(folder), ec_transfer_config=consumer, **options).create_engine_config()
        self._renderer = renderer_from_config(config)
        self._resolver = PlaceholderMetadataResolver(config.model_config)
        self._model = object.__new__(get_model_cls(config.model_config))
        vars(self._model)["config"] = config.model_config.hf_config

    def _render(self, parts, options):
        messages, extras = [{"role": "user", "content": parts}], {"mm_processor_kwargs": options}
        _, (prompt,) = self._renderer.render_chat([messages], ChatParams(), prompt_extras=extras)
        data, hashes, places = prompt["mm_kwargs"], prompt["mm_hashes"], prompt["mm_placeholders"]
        return prompt["prompt_token_ids"], [
            MultiModalFeatureSpec(data[kind][index], kind, hashes[kind][index], places[kind][index])
            for kind, index in argsort_mm_positions(places)
        ]

    def entries(self, part, options):
        """Return what an encoder responds, with any connector."""
        return json.loads(json.dumps(collect_ec_item_metadata(self._render([part], options)[1], self._resolver)))

    def prompt(self, parts, options):
        tokens, features = self._render(parts, options)
        positions, delta = self._model.get_mrope_input_positions(tokens, features)
        items = [(one.identifier, one.mm_position.extract_embeds_range()) for one in features]
        return tokens, items, positions.tolist(), delta


@pytest.fixture(scope="module")
def qwen2_5():
    return Frontend(TINY_QWEN)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("qwen3-vl"), transformers.AutoTokenizer.from_pretrained(TINY_QWEN)
    names = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    other = transformers.AutoConfig.from_pretrained(TINY_QWEN)
    transformers.Qwen3VLConfig(
        architectures=["Qwen3VLForConditionalGeneration"], **{name: getattr(other, name) for name in names}
    ).save_pretrained(folder)
    size = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size, patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(size=size),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)
    return Frontend(folder)


SMALL = (64, 64)
SIZE = {"shortest_edge": 96 * 96, "longest_edge": 128 * 128}
MEDIA = {
    "images": lambda: [noise(1, (112, 56)), noise(2, (200, 300))],
    "29.97 fps": lambda: [video(1, 100, SMALL, 29.97)],
    "time-lapse": lambda: [video(1, 5, SMALL, 0.2)],
    "one pair of frames": lambda: [video(1, 2, SMALL, 24)],
    "frame list": lambda: [frame_list(1, 5, SMALL)],
    "videos of one length": lambda: [video(1, 48, SMALL, 24), video(2, 50, SMALL, 25)],
    "mixed": lambda: [video(1, 90, SMALL, 30), noise(1, SMALL), video(2, 7, SMALL, 1)],
}


@pytest.mark.parametrize("options", [{}, {"size": SIZE}], ids=["defaults", "options"])
@pytest.mark.parametrize("case", MEDIA)
@pytest.mark.parametrize("model", ["qwen2_5", "qwen3"])
def test_what_the_router_sends_gives_the_same_prompt_and_positions_as_the_bytes(request, model, case, options):
    frontend = request.getfixturevalue(model)
    parts = [read_part(part) for part in question(*MEDIA[case]())["messages"][0]["content"]]
    media = Media({part: Item(str(index), part.url) for index, part in enumerate(parts)})
    for item_id, part in media.unencoded().items():
        media.encodings[item_id] = Encoding.read(None, part.modality, frontend.entries(media.with_bytes(part), options))
    sent, whole = ([write(part) for part in parts] for write in (media.for_consumer, media.with_bytes))
    assert frontend.prompt(sent, options) == frontend.prompt(whole, options)
    assert media.by_metadata == (model == "qwen3" or case == "images")
