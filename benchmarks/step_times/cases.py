"""The models, cards and steps on which the estimates are fitted, and those that are held out to check them."""

from typing import NamedTuple


class Subject(NamedTuple):
    """This is a model of which aisimulate has the config.json, or that of its 16-bit original."""

    name: str
    family: str
    tensors: tuple[int, ...]


FITTED_MODELS = (
    Subject("Qwen/Qwen3-VL-4B-Instruct", "dense", (1, 2)),
    Subject("Qwen/Qwen3-VL-8B-Instruct", "dense", (1, 2, 4, 8)),
    Subject("meta-llama/Meta-Llama-3.1-70B", "dense", (2, 4, 8)),
    Subject("Qwen/Qwen3-30B-A3B", "MoE", (1, 2, 4)),
    Subject("mistralai/Mixtral-8x22B-v0.1", "MoE", (4, 8)),
    Subject("deepseek-ai/DeepSeek-V3", "MLA", (8,)),
    Subject("Qwen/Qwen3.5-27B", "hybrid", (1, 2, 4)),
    Subject("Qwen/Qwen3.5-122B-A10B", "hybrid", (4, 8)),
    Subject("nvidia/Llama-3.1-70B-Instruct-FP8", "quantized", (2, 4, 8)),
    Subject("Qwen/Qwen3-8B-FP8", "quantized", (1, 2, 4)),
    Subject("Qwen/Qwen3-30B-A3B-FP8", "quantized", (1, 2)),
    Subject("openai/gpt-oss-20b", "quantized", (1, 2)),
)
HELD_OUT_MODELS = (
    Subject("Qwen/Qwen3-VL-2B-Instruct", "dense", (1, 2)),
    Subject("meta-llama/Meta-Llama-3.1-8B", "dense", (1, 2, 4)),
    Subject("Qwen/Qwen3-VL-32B-Instruct", "dense", (1, 2, 4, 8)),
    Subject("mistralai/Mixtral-8x7B-v0.1", "MoE", (2, 4, 8)),
    Subject("Qwen/Qwen3-VL-235B-A22B-Instruct", "MoE", (4, 8)),
    Subject("moonshotai/Kimi-K2-Instruct", "MLA", (8,)),
    Subject("Qwen/Qwen3.5-35B-A3B", "hybrid", (1, 2, 4)),
    Subject("nvidia/Nemotron-H-56B-Base-8K", "hybrid", (2, 4, 8)),
    Subject("Qwen/Qwen3-32B-FP8", "quantized", (1, 2, 4)),
    Subject("openai/gpt-oss-120b", "quantized", (1, 2, 4)),
    # The errors of those above led to the formula's padding and clock. Those below had no part in the formula either.
    Subject("meta-llama/Meta-Llama-3.1-405B", "dense", (8,)),
    Subject("Qwen/Qwen3-Coder-480B-A35B-Instruct", "MoE", (8,)),
    Subject("moonshotai/Kimi-K2.5", "MLA", (8,)),
    Subject("Qwen/Qwen3.5-397B-A17B", "hybrid", (8,)),
    Subject("Qwen/Qwen3-235B-A22B-FP8", "quantized", (2, 4)),
)
UNMEASURED = ("nvidia/Nemotron-H-56B-Base-8K",)
"""aisimulate has no table of vLLM's Mamba kernels, and its formula gives the recurrent state almost no time."""
FITTED_CARDS = {"h100": "HOPPER", "b200": "BLACKWELL", "l40s": "ADA"}
"""Each with the name of its constants."""
HELD_OUT_CARDS = "h200", "a100"

PROMPTS = 512, 1024, 2048, 4096, 8192
BATCHES = (1, 2048), (8, 2048), (32, 512), (32, 2048), (32, 8192), (64, 2048), (128, 2048)
"""Each is a number of requests that decode, and the context of each."""
IMAGES = 256, 400, 880, 2040, 4096
"""In the language model's tokens."""
