"""Shapes and step times that are estimated from a config.json."""

import pytest

from epd_simulator.estimates.cards import CARDS
from epd_simulator.estimates.roofline import estimate
from epd_simulator.estimates.shape import ConfigError, read_shape
from rig import model_configs as configs
from rig.model_configs import DEEPSEEK_V3, GEMMA3_27B, LLAMA_8B, QWEN3_30B_A3B, QWEN3_VL_8B, QWEN3_VL_32B

SMALL_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}


def on(config, card="h100", tensor=1, **options):
    return estimate(read_shape(config, **options), CARDS[card], tensor)


def prefill(model, tokens):
    return model.step_time(tokens, tokens**2, 0)


def decode(model, requests, context=2048):
    return model.step_time(requests, 0, requests * context, requests)


def with_tower(kind, vision=None, **fields):
    return {"text_config": LLAMA_8B, "vision_config": {"model_type": kind, **SMALL_TOWER, **(vision or {})}, **fields}


def compressed(weights, inputs=None, **fields):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **fields}


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (LLAMA_8B, 8.03),
        (QWEN3_VL_8B, 8.77),
        (QWEN3_VL_32B, 33.4),
        (configs.QWEN2_VL_7B, 8.29),
        (configs.QWEN2_5_VL_7B, 8.29),
        (configs.LLAVA_7B, 7.06),
        (GEMMA3_27B, 27.4),
        (QWEN3_30B_A3B, 30.5),
        (DEEPSEEK_V3, 671),
        (configs.QWEN3_NEXT_80B, 79.7),
    ],
)
def test_known_models_have_their_known_parameters(config, billions):
    assert read_shape(config).weight_bytes / 2e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize(
    ("config", "tensor", "size"),
    [
        (QWEN3_VL_8B, 1, 147_456),
        (QWEN3_VL_32B, 2, 262_144),
        (configs.LLAVA_7B, 1, 524_288),
        (QWEN3_30B_A3B, 4, 98_304),
        (QWEN3_30B_A3B, 8, 2 * 98_304),
        (DEEPSEEK_V3, 8, 8 * 70_272),
    ],
)
def test_a_token_adds_the_cache_of_every_rank_to_a_transfer(config, tensor, size):
    assert on(config, tensor=tensor).kv_bytes == size


def test_deepstack_adds_to_the_embeddings():
    assert (on(QWEN3_VL_8B).embedding_bytes, on(configs.QWEN2_VL_7B).embedding_bytes) == (32_768, 7168)


@pytest.mark.parametrize(
    ("config", "card", "tensor", "encodes", "prefills", "decodes"),
    [
        (QWEN3_VL_8B, "h100", 1, (4.8, 11.9, 37.0, 104.6), (12.0, 43.6, 202.5), (6.4, 10.2, 19.5)),
        (QWEN3_VL_8B, "h200", 1, (4.4, 11.3, 35.8, 103.8), (11.6, 41.3, 200.8), (5.1, 7.6, 15.1)),
        (QWEN3_VL_8B, "l40s", 1, (15.1, 35.9, 107.7, 322.3), (39.3, 142.9, 728.0), (21.7, 39.3, 82.0)),
        (QWEN3_VL_32B, "h100", 2, (4.5, 9.9, 24.4, 66.8), (28.4, 105.5, 474.3), (13.5, 17.6, 27.5)),
        (QWEN3_VL_32B, "h200", 2, (4.3, 9.3, 22.8, 62.7), (27.7, 101.4, 472.1), (10.7, 13.5, 20.9)),
    ],
)
def test_step_times_are_near_aisimulates(config, card, tensor, encodes, prefills, decodes):
    model = on(config, card, tensor)
    assert [model.encode_time(tokens) for tokens in (400, 880, 2040, 4096)] == pytest.approx(encodes, rel=0.15)
    assert [prefill(model, tokens) for tokens in (512, 2048, 8192)] == pytest.approx(prefills, rel=0.15)
    assert [decode(model, requests) for requests in (1, 32, 128)] == pytest.approx(decodes, rel=0.15)


def test_step_times_are_near_the_published_ones():
    model = on(QWEN3_VL_32B, "h200", 2)
    assert decode(model, 1) == pytest.approx(10.99, rel=0.2)
    assert 8192_000 / prefill(model, 8192) == pytest.approx(15_751, rel=0.2)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("config", [QWEN3_VL_8B, GEMMA3_27B, DEEPSEEK_V3, configs.QWEN3_NEXT_80B])
def test_more_tokens_never_take_less_time(config, card):
    model = on(config, card, 2, quantization="fp8")
    for curve in (model.step, model.encode):
        times = [curve.at(tokens) for tokens in (1, 7, 100, 3000, 50_000)]
        assert times == sorted(times)
    assert model.step.at(1) > 0


def test_an_encoder_has_one_card_of_its_own_kind():
    model = estimate(read_shape(QWEN3_VL_32B), CARDS["h100"], 2, encoder_card=CARDS["l40s"])
    assert model.gpus == 2
    assert model.encode == on(QWEN3_VL_32B, "h100", 2).encode
    assert model.on_encoder == on(QWEN3_VL_32B, "l40s").encode


def test_the_cache_gets_what_the_weights_leave():
    half = estimate(read_shape(QWEN3_VL_8B), CARDS["h100"], 1, memory_utilization=0.5)
    assert 0 < half.kv_tokens < 350_000 < on(QWEN3_VL_8B).kv_tokens < 420_000
    assert on(QWEN3_VL_8B, kv_cache_dtype="fp8").kv_tokens == pytest.approx(2 * on(QWEN3_VL_8B).kv_tokens, abs=1)
    assert on(QWEN3_VL_32B, "l40s").kv_tokens <= 0


def test_a_small_batch_reads_few_experts():
    model = on(QWEN3_30B_A3B)
    assert model.step.at(1) < model.step.at(128) / 3


def test_a_hybrid_pays_for_each_stream_and_less_for_its_length():
    hybrid, plain = on(configs.QWEN3_NEXT_80B), on(QWEN3_30B_A3B)
    assert read_shape(configs.QWEN3_NEXT_80B).is_hybrid and not read_shape(QWEN3_30B_A3B).is_hybrid
    assert hybrid.stream > plain.stream == 0
    assert hybrid.context == pytest.approx(plain.context / 4)


def test_mamba_layers_are_read_from_a_pattern():
    mamba = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    config = LLAMA_8B | mamba | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*-"}
    assert any("Mamba" in caveat for caveat in read_shape(config).caveats)
    assert on(config).context == pytest.approx(on(LLAMA_8B).context / 32)


def test_sliding_windows_shrink_the_cache_and_say_so():
    assert on(GEMMA3_27B).kv_bytes == 8192 * (10 + 52 / 4)
    assert any("Sliding windows" in caveat for caveat in read_shape(GEMMA3_27B).caveats)
    assert read_shape(QWEN3_VL_8B).caveats == ()
    assert on(configs.QWEN2_VL_7B).kv_bytes == 57_344  # its window is switched off


def test_window_attention_makes_large_images_cheaper():
    assert on(configs.QWEN2_5_VL_7B).encode_time(8192) < on(configs.QWEN2_VL_7B).encode_time(8192) / 2


@pytest.mark.parametrize(
    ("config", "patches"),
    [
        (configs.LLAVA_7B, 1),
        (GEMMA3_27B, 16),
        (with_tower("smolvlm_vision", scale_factor=3), 9),
        (with_tower("intern_vit_6b", downsample_ratio=0.5), 4),
        (with_tower("pixtral", model_type="mistral3"), 4),
        (with_tower("llama4_vision_model"), 4),
        (with_tower("moonvit"), 4),
    ],
)
def test_each_tower_merges_its_patches(config, patches):
    assert read_shape(config).tower.patches == patches


@pytest.mark.parametrize("config", [LLAMA_8B, with_tower("novel"), {"text_config": LLAMA_8B, "audio_config": {}}])
def test_text_works_without_a_known_tower(config):
    assert not read_shape(config).has_tower
    assert on(config).step == on(LLAMA_8B).step
    assert bool(read_shape(config).caveats) == (config is not LLAMA_8B)


@pytest.mark.parametrize(
    "config",
    [{"llm_config": LLAMA_8B}, {"language_config": LLAMA_8B}, {"thinker_config": {"text_config": LLAMA_8B}}],
)
def test_the_language_model_may_be_nested(config):
    shape = read_shape(config)
    assert (shape.weight_bytes, shape.max_length) == (read_shape(LLAMA_8B).weight_bytes, 131_072)


@pytest.mark.parametrize(
    ("quantization", "gigabytes"),
    [
        ({"quant_method": "fp8"}, 9.08),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 5.7),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 9.08),
        (compressed({"num_bits": 8}, {"num_bits": 8, "type": "float"}), 9.08),
        (compressed({"num_bits": 4, "group_size": 128}), 5.7),
        (compressed({"num_bits": 8}, ignore=["re:.*self_attn.*"]), 10.42),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 6.03),
    ],
)
def test_quantization_shrinks_all_but_the_embeddings(quantization, gigabytes):
    shape = read_shape(LLAMA_8B | {"quantization_config": quantization})
    assert shape.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.01)


def test_fp8_speeds_up_prefill_only_on_a_card_that_multiplies_in_it():
    assert prefill(on(LLAMA_8B, quantization="fp8"), 8192) < 0.8 * prefill(on(LLAMA_8B), 8192)
    assert prefill(on(LLAMA_8B, "a100", quantization="fp8"), 8192) >= prefill(on(LLAMA_8B, "a100"), 8192)


def test_formats_whose_times_are_uncertain_say_so():
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert any("not checked" in caveat for caveat in read_shape(LLAMA_8B | awq).caveats)
    assert any("integer experts" in caveat for caveat in read_shape(QWEN3_30B_A3B | awq).caveats)
    assert read_shape(LLAMA_8B, quantization="fp8").caveats == ()


def test_float32_doubles_the_weights():
    assert read_shape(LLAMA_8B, dtype="float32").weight_bytes == 2 * read_shape(LLAMA_8B).weight_bytes


@pytest.mark.parametrize(("config", "sizes"), [(QWEN3_VL_8B, [1, 2, 4, 8, 16]), (configs.QWEN2_VL_7B, [1, 2, 4])])
def test_ranks_must_divide_the_heads(config, sizes):
    assert [tensor for tensor in range(17) if read_shape(config).allows_tensor(tensor)] == sizes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "the config must be an object"),
        ({}, "hidden_size is missing"),
        ({"text_config": "llama"}, "text_config must be an object"),
        ({"text_config": LLAMA_8B | {"hidden_size": "4096"}}, "text_config.hidden_size must be a whole number"),
        (LLAMA_8B | {"num_attention_heads": 0}, "num_attention_heads must be"),
        (LLAMA_8B | {"num_hidden_layers": True}, "num_hidden_layers must be"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        (LLAMA_8B | {"layer_types": ["novel"] * 32}, "layer_types has a layer"),
        (LLAMA_8B | {"layer_types": ["full_attention"]}, "layer_types must have an entry"),
        (LLAMA_8B | {"num_experts": 8}, "num_experts_per_tok is missing"),
        (LLAMA_8B | {"kv_lora_rank": 512}, "qk_nope_head_dim is missing"),
        (LLAMA_8B | {"quantization_config": {"quant_method": "novel"}}, "quantization_config.quant_method"),
        (LLAMA_8B | {"quantization_config": {"quant_method": "awq"}}, "quantization_config.bits is missing"),
        (with_tower("pixtral", {"hidden_size": 1.5}), "vision_config.hidden_size must be"),
    ],
)
def test_a_bad_config_names_its_field(config, message):
    with pytest.raises(ConfigError, match=message):
        read_shape(config)


@pytest.mark.parametrize("option", ["dtype", "quantization", "kv_cache_dtype"])
def test_a_bad_option_names_its_flag(option):
    with pytest.raises(ConfigError, match=f"--{option.replace('_', '-')}"):
        read_shape(LLAMA_8B, **{option: "novel"})
