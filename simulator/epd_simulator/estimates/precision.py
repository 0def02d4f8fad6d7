"""This reads how a model stores and multiplies its numbers, from its config and vLLM's options."""

from dataclasses import dataclass
from typing import Literal

from epd_simulator.estimates.config import ConfigError, Section

Math = Literal["fp32", "16-bit", "fp8", "int8", "fp4"]


@dataclass(frozen=True)
class Precision:
    """This is the format of a matrix."""

    bits: float
    """For each weight, with its share of the scales."""
    math: Math = "16-bit"
    block_scaled: bool = False


@dataclass(frozen=True)
class Precisions:
    """These are the formats of a model's parts."""

    plain: Precision
    """Of the activations, the embeddings and the tower."""
    attention: Precision
    mlp: Precision
    experts: Precision
    cache_bytes: int
    """For each number in the KV cache."""


_HALF, _FP8, MXFP4, _NVFP4 = Precision(16), Precision(8, "fp8"), Precision(4.25), Precision(4.5, "fp4")
_FP8_BLOCKS = Precision(8, "fp8", block_scaled=True)
_DTYPES = dict.fromkeys(("auto", "half", "float16", "bfloat16"), _HALF)  # `auto` casts a float32 checkpoint down
_DTYPES |= dict.fromkeys(("float", "float32"), Precision(32, "fp32"))
_MODELOPT = {"FP8": _FP8, "FP8_PER_CHANNEL_PER_TOKEN": _FP8, "FP8_PB_WO": _FP8_BLOCKS, "NVFP4": _NVFP4}
_SCALE_BITS = 16


def read_precisions(found: Section | None, dtype: str, quantization: str | None, kv_cache_dtype: str) -> Precisions:
    """`found` is the checkpoint's `quantization_config`, which comes before `--quantization`."""
    if (plain := _DTYPES.get(dtype)) is None:
        raise ConfigError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    cache_bytes = _cache_bytes(kv_cache_dtype, found, plain)
    if found is None and quantization is None:
        return Precisions(plain, plain, plain, plain, cache_bytes)
    section = found or Section({}, "quantization_config.")
    method = (section.text("quant_method") or quantization or ("modelopt" * section.has("quant_algo"))).lower()
    weights = _weights(method, section)
    if method == "mxfp4":
        return Precisions(plain, plain, plain, weights, cache_bytes)
    skipped = section.items(str, "ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers")
    patterns = [name for name in skipped if ("*" in name or "." not in name) and "vis" not in name]
    attention = plain if any(name.rstrip(".*$").endswith("self_attn") for name in patterns) else weights
    mlp = plain if any(name.rstrip(".*$").endswith("shared_experts") for name in patterns) else weights
    return Precisions(plain, attention, mlp, weights, cache_bytes)


def _weights(method: str, section: Section) -> Precision:
    if method in ("fp8", "fbgemm_fp8", "ptpc_fp8"):
        return _FP8_BLOCKS if section.has("weight_block_size") else _FP8
    if method.removesuffix("_marlin") in ("awq", "gptq", "auto-round", "moe_wna16"):
        return Precision(section.size("bits", "w_bit") + _scales(section))
    if method == "mxfp4":
        return MXFP4
    if method == "compressed-tensors":
        return _compressed(section)
    if method == "modelopt_fp4":
        return _NVFP4
    if method == "modelopt":
        algorithm = (section.child("quantization") or section).text("quant_algo")
        if algorithm not in _MODELOPT:
            raise section.error("quant_algo", f"must be one of {', '.join(_MODELOPT)}, not {algorithm!r}")
        return _MODELOPT[algorithm]
    known = "fp8, awq, gptq, compressed-tensors, modelopt or mxfp4"
    raise ConfigError(f"{section.path}quant_method or --quantization must be {known}, not {method!r}")


def _compressed(section: Section) -> Precision:
    groups = section.child("config_groups")
    group = groups.child(*groups.fields) if groups else None
    if group is None or (weights := group.child("weights")) is None:
        raise section.error("config_groups", "has no group with weights")
    bits, inputs = weights.size("num_bits"), group.child("input_activations")
    math: Math = "16-bit"
    if inputs and inputs.size("num_bits") == 4:
        return _NVFP4
    if inputs and inputs.size("num_bits") == 8:
        math = "fp8" if inputs.text("type") == "float" else "int8"
    return Precision(bits + _scales(weights), math, block_scaled=weights.text("strategy") == "block")


def _scales(section: Section) -> float:
    """Return the bits that the groups' scales add to a weight. A group size of -1 means one scale a channel."""
    if section.fields.get("group_size") in (None, -1):
        return 0
    return _SCALE_BITS / section.size("group_size")


def _cache_bytes(kv_cache_dtype: str, found: Section | None, plain: Precision) -> int:
    if kv_cache_dtype.startswith(("fp8", "int8")):
        return 1
    if kv_cache_dtype in ("float16", "bfloat16"):
        return 2
    if kv_cache_dtype != "auto":
        raise ConfigError(f"--kv-cache-dtype must be auto, float16, bfloat16 or an 8-bit type, not {kv_cache_dtype!r}")
    if found and (found.child("quantization") or found).has("kv_cache_scheme", "kv_cache_quant_algo"):
        return 1
    return int(plain.bits // 8)
