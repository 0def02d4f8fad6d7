"""This reads a language model's blocks from its config."""

from collections import Counter
from collections.abc import Iterator

from epd_simulator.estimates.blocks import Attention, Block, Experts, LatentAttention, Mlp, Recurrence
from epd_simulator.estimates.config import Section

_MOST_LAYERS = 10_000
_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_EXPERTS = "num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"
_UNGATED = "nemotron_h", "nemotron", "phi", "starcoder2", "gpt_neox"


def read_blocks(text: Section) -> Counter[Block]:
    """Return how often each block occurs."""
    if text.has("block_configs", "compress_ratios"):
        name = "block_configs" if text.has("block_configs") else "compress_ratios"
        raise text.error(name, "describes layers that cannot be estimated")
    if text.kind == "nemotron_h":
        kinds = [_PATTERN.get(letter, letter) for letter in text.text("hybrid_override_pattern")]
        if not (kinds := kinds or text.items(str, "layers_block_type")):
            raise text.error("hybrid_override_pattern", "is missing")
        return Counter(_block(text, kind, "hybrid_override_pattern") for kind in kinds)
    return Counter(_paired_blocks(text))


def _paired_blocks(text: Section) -> Iterator[Block]:
    """Yield each layer's attention or recurrence, and then its feed-forward block."""
    if (layers := text.size("num_hidden_layers")) > _MOST_LAYERS:
        raise text.error("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
    kinds = text.items(str, "layer_types", "layers_block_type") or [_kind(text, layer) for layer in range(layers)]
    if len(kinds) < layers:
        raise text.error("layer_types", f"must have an entry for each of the {layers} layers")
    mixers = {kind: _block(text, kind, "layer_types") for kind in dict.fromkeys(kinds)}
    for layer, kind in enumerate(kinds[:layers]):
        yield mixers[kind]
        if text.kind == "falcon_h1":  # its layers have both
            yield _mamba(text)
        yield _experts(text) if _has_experts(text, layer) else _mlp(text)


def _kind(text: Section, layer: int) -> str:
    """Return a layer's type, for a config that does not list them."""
    if interval := text.count("full_attention_interval"):
        return "linear_attention" if (layer + 1) % interval else "attention"
    if linear := text.child("linear_attn_config"):
        return "linear_attention" if layer + 1 in linear.items(int, "kda_layers") else "attention"
    if period := text.count("attn_layer_period"):
        return "attention" if layer % period == text.count("attn_layer_offset") else "mamba"
    if text.has("attn_layer_indices"):
        return "attention" if layer in text.items(int, "attn_layer_indices") else "mamba"
    if text.has("hybrid_layer_pattern"):
        return "sliding_attention" if text.items(int, "hybrid_layer_pattern")[layer : layer + 1] == [1] else "attention"
    if not text.flag("use_sliding_window", default=not text.kind.startswith("qwen")):
        return "attention"
    period = text.count("sliding_window_pattern")
    is_global = (period and (layer + 1) % period == 0) or layer < text.count("max_window_layers")
    return "attention" if is_global or not text.count("sliding_window", "attention_chunk_size") else "sliding_attention"


def _block(text: Section, kind: str, field: str) -> Block:
    match kind:
        case "attention" | "full_attention" | "deepseek_sparse_attention":
            return _latent_attention(text) if text.has("kv_lora_rank") else _attention(text, None)
        case "sliding_attention" | "chunked_attention":
            return _attention(text, text.size("sliding_window", "attention_chunk_size"))
        case "linear_attention" if not text.has("mamba_d_state", "ssm_state_size"):
            return _linear_attention(text)
        case "mamba" | "linear_attention":
            return _mamba(text)
        case "mlp":
            return _mlp(text)
        case "moe":
            return _experts(text)
    raise text.error(field, f"has a layer that cannot be estimated: {kind!r}")


def _attention(text: Section, window: int | None) -> Attention:
    heads = text.size("num_attention_heads")
    kv_heads = text.size("num_key_value_heads", default=heads)
    size = text.size("head_dim", "attention_head_dim", default=max(1, text.size("hidden_size") // heads))
    if window is None:
        kv_heads = text.size("num_global_key_value_heads", default=kv_heads)
        size = text.size("global_head_dim", default=size)
    else:
        kv_heads = text.size("swa_num_key_value_heads", default=kv_heads)
    return Attention(heads, kv_heads, size, window, text.flag("attn_output_gate"))


def _latent_attention(text: Section) -> LatentAttention:
    sizes = text.size("qk_nope_head_dim"), text.count("qk_rope_head_dim"), text.size("v_head_dim")
    return LatentAttention(
        text.size("num_attention_heads"), text.count("q_lora_rank"), text.size("kv_lora_rank"), *sizes
    )


def _linear_attention(text: Section) -> Recurrence:
    if linear := text.child("linear_attn_config"):
        heads, size = linear.size("num_heads"), linear.size("head_dim")
        return Recurrence(heads, 3 * heads * size, heads * size, 4 * heads * size * size)
    heads, key_size = text.size("linear_num_key_heads"), text.size("linear_key_head_dim")
    inner = text.size("linear_num_value_heads") * text.size("linear_value_head_dim")
    return Recurrence(heads, 2 * (heads * key_size + inner), inner, inner * key_size * _state_bytes(text))


def _mamba(text: Section) -> Recurrence:
    state = text.size("ssm_state_size", "mamba_d_state")
    if text.has("mamba_num_heads"):
        inner = text.size("mamba_num_heads") * text.size("mamba_head_dim")
    else:
        inner = text.count("mamba_d_ssm") or text.size("mamba_expand") * text.size("hidden_size")
    heads = text.size("mamba_num_heads", "mamba_n_heads", default=inner)  # Mamba 1 has a head for each channel
    projected = 2 * (inner + text.count("n_groups", "mamba_n_groups") * state)
    return Recurrence(heads, projected, inner, inner * state * _state_bytes(text), is_mamba=True)


def _state_bytes(text: Section) -> int:
    return 4 if text.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32" else 2


def _mlp(text: Section) -> Mlp:
    width = text.count("intermediate_size_mlp", "shared_intermediate_size") or text.size("intermediate_size")
    return Mlp(width, text.kind not in _UNGATED)


def _has_experts(text: Section, layer: int) -> bool:
    if text.count(*_EXPERTS) < 2 or layer < text.count("first_k_dense_replace", "num_dense_layers"):
        return False
    if text.has("moe_layers"):
        return layer in text.items(int, "moe_layers")
    if isinstance(text.fields.get("moe_layer_freq"), list):
        return text.items(int, "moe_layer_freq")[layer : layer + 1] == [1]
    if period := text.count("expert_layer_period", "moe_layer_freq"):
        return layer % period == text.count("expert_layer_offset")
    step = text.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return (layer + 1) % step == 0 and layer not in text.items(int, "mlp_only_layers")


def _experts(text: Section) -> Experts:
    count, has_gate = text.size(*_EXPERTS), text.kind not in _UNGATED
    if (
        chosen := text.size("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_top_k")
    ) > count:
        raise text.error("num_experts_per_tok", f"must be at most the {count} experts")
    width = text.size("moe_intermediate_size", "intermediate_size")
    shared = text.count(
        "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
    ) or width * text.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    if text.kind in ("llama4_text", "gemma4_text"):  # no field says that these have a shared expert
        shared = text.size("intermediate_size")
    beside = Mlp(shared, has_gate) if shared else None
    return Experts(count, chosen, Mlp(width, has_gate), beside, text.count("moe_latent_size"))
