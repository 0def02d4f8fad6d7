"""The fields that transformers fills in, by `model_type`. A nested config often has only those that differ."""


def _layers(layers: int, hidden: int, width: int, heads: int, **others: object) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "intermediate_size": width}
    return {"num_hidden_layers": layers, "num_attention_heads": heads, **sizes, **others}


_GEMMA = _layers(26, 2304, 9216, 8, num_key_value_heads=4, head_dim=256, sliding_window=4096, tie_word_embeddings=True)
_IDEFICS = _layers(12, 1152, 3072, 16, image_size=224, patch_size=32)
_QWEN_TOWER: dict[str, object] = {"num_heads": 16, "spatial_merge_size": 2}
_QWEN3_TOWER = _QWEN_TOWER | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}

DEFAULTS: dict[str, dict[str, object]] = {
    "llama": _layers(32, 4096, 11008, 32, vocab_size=32_000, max_position_embeddings=2048),
    "mistral": _layers(32, 4096, 14336, 32, num_key_value_heads=8, vocab_size=32_000, sliding_window=4096)
    | {"max_position_embeddings": 131_072},
    "qwen2": _layers(32, 4096, 22016, 32, vocab_size=151_936, max_position_embeddings=32_768),
    "gemma": {"tie_word_embeddings": True},
    "gemma2": _GEMMA | {"vocab_size": 256_000, "max_position_embeddings": 8192, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6},
    "gemma4_text": {"global_head_dim": 512, "tie_word_embeddings": True},
    "llama4_text": {"attention_chunk_size": 8192, "sliding_window_pattern": 4},
    "qwen3_next": {"full_attention_interval": 4, "attn_output_gate": True},
    "qwen3_5_text": {"full_attention_interval": 4, "attn_output_gate": True},
    "qwen3_5_moe_text": {"full_attention_interval": 4, "attn_output_gate": True},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "gemma3": {"mm_tokens_per_image": 256},
    "idefics3": {"scale_factor": 2},
    "smolvlm": {"scale_factor": 2},
    "internvl": {"downsample_ratio": 0.5},
    "mistral3": {"spatial_merge_size": 2},
}

TOWER_DEFAULTS: dict[str, dict[str, object]] = {
    "qwen2_vl": _QWEN_TOWER | {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4},
    "qwen2_5_vl": _QWEN_TOWER
    | {"depth": 32, "patch_size": 14, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]},
    "qwen3_vl": _QWEN3_TOWER | {"deepstack_visual_indexes": [8, 16, 24]},
    "qwen3_5": _QWEN3_TOWER,
    "siglip": _layers(12, 768, 3072, 12, image_size=224, patch_size=16),
    "clip": _layers(12, 768, 3072, 12, image_size=224, patch_size=32),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "intern": _layers(24, 1024, 4096, 16, image_size=448, patch_size=14),
    "pixtral": _layers(24, 1024, 4096, 16),
    "llama4": _layers(34, 768, 5632, 16, image_size=448, patch_size=14, pixel_shuffle_ratio=0.5),
    "moonvit": _layers(27, 1152, 4304, 16, merge_kernel_size=[2, 2]),
}
"""These are by the tower's family, as a tower often has the `model_type` of its whole model."""
