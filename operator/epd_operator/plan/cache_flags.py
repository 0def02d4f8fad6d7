"""This module lists the vLLM flags and variables that change what a cache holds, on which all pools must agree."""

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.plan.vllm_parser import Flag, Flags, flags_of

_SELF_DRAFTING = ("ngram", "ngram_gpu", "suffix")

PAGE_FLAGS = frozenset(
    {
        *("--kv-cache-dtype", "--kv-cache-dtype-skip-layers", "--block-size", "--attention-backend"),
        *("--disable-sliding-window", "--disable-hybrid-kv-cache-manager"),
        *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--mamba-block-size"),
    }
)
"""Flags that change only the bytes of a KV page, of which encoders have none."""

PAGE_VARIABLES = frozenset(
    {"VLLM_MLA_DISABLE", "VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"}
)

CACHE_FLAGS = PAGE_FLAGS | frozenset(
    {
        # The weights, and how they are run.
        *("--quantization", "--quantization-config", "--hf-overrides", "--hf-config-path", "--load-format"),
        *("--trust-remote-code", "--code-revision", "--model-impl", "--model-class-overrides"),
        *("--lora-modules", "--default-mm-loras", "--enable-tower-connector-lora", "--lora-target-modules"),
        # The tokens of a prompt.
        *("--tokenizer", "--tokenizer-mode", "--tokenizer-revision", "--interleave-mm-strings"),
        *("--chat-template", "--chat-template-content-format", "--default-chat-template-kwargs"),
        "--exclude-tools-when-tool-choice-none",
        # The embeddings of an item, and its name.
        *("--mm-processor-kwargs", "--media-io-kwargs", "--mm-hasher-algorithm"),
        *("--video-pruning-rate", "--video-pruning-method", "--mm-encoder-attn-dtype"),
    }
)
"""Flags that change what a cache holds. They are part of the fingerprint."""

CACHE_VARIABLES = PAGE_VARIABLES | {"VLLM_USE_MODELSCOPE", "VLLM_VIDEO_LOADER_BACKEND"}
"""Variables that do the same."""


def cache_setting(flag: Flag) -> str | None:
    """Return which of `CACHE_FLAGS` this sets. The attention backend can also be a key of another flag."""
    if flag.name == "--attention-config" and "backend" in Flags([flag]).mapping(flag.name):
        return "--attention-backend"
    return flag.name if flag.name in CACHE_FLAGS else None


def cache_settings(spec: Spec, role: Role) -> dict[str, object]:
    """Return the value that each cache flag and variable ends up with in a pool, however it was spelt."""
    flags = flags_of(spec, role)
    settings = {name: value for name in sorted(CACHE_FLAGS) if (value := flags.value(name)) is not None}
    if backend := flags.mapping("--attention-config").get("backend"):
        settings["--attention-backend"] = backend
    for variable in (*spec.engine.env, *spec.pools[role].env):
        if variable.name in CACHE_VARIABLES:
            source = variable.value_from and variable.value_from.model_dump(by_alias=True, exclude_none=True)
            settings[variable.name] = source or variable.value or ""
    return settings


def drafter(flags: Flags) -> dict[str, object]:
    """Return the draft model, whose layers have pages in the KV cache, or nothing if there is none."""
    config = flags.mapping("--speculative-config")
    method, model = (config.get(key) or flags.value(f"--spec-{key}") for key in ("method", "model"))
    if (method or model) in (None, *_SELF_DRAFTING):
        return {}
    # With a model and no method, vLLM works the method out from the model's files.
    return {"model": model or method, "revision": config.get("revision"), "quantization": config.get("quantization")}
