"""`python -m benchmarks.step_times.probe FILE` writes aisimulate's time for every case into a JSON file.

It runs with aisimulate on its path. A step for which aisimulate has no measured table is left out.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import aisimulate_core
from aisimulate_core.sdk.rust_engine_step import RustForwardPassPerfModel

from benchmarks.step_times import cases

CONFIGS = Path(aisimulate_core.__file__).parent / "model_configs"
SYSTEMS = {"h100": "h100_sxm", "h200": "h200_sxm", "b200": "b200_sxm", "a100": "a100_sxm", "l40s": "l40s"}
NO_TABLE = ValueError, RuntimeError
PATCHES = 4
"""In one token of Qwen3-VL."""


def read_config(name: str) -> dict:
    """Return a model's config.json, with the quantization that ModelOpt keeps in a file beside it."""
    stem = name.replace("/", "--")
    config = json.loads((CONFIGS / f"{stem}_config.json").read_text())
    if (beside := CONFIGS / f"{stem}_hf_quant_config.json").exists():
        algorithm = json.loads(beside.read_text())["quantization"]["quant_algo"]
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    return config


def steps(name: str, card: str, tensor: int) -> Iterator[tuple[str, int, int, float]]:
    """Yield each step's kind, requests, tokens of each request, and milliseconds."""
    has_images = "-VL-" in name and card != "a100"
    options = {"model": name, "system": SYSTEMS[card], "backend": "vllm", "worker_type": "aggregated", "tp": tensor}
    options |= {"backend_version": "0.14.0" if card == "a100" else "0.24.0", "moe_tp_size": tensor, "moe_ep_size": 1}
    # aisimulate would give an FP8 model an FP8 cache, which vLLM does not by default.
    options |= {"kvcache_quant_mode": "bfloat16", "fmha_quant_mode": "bfloat16"}
    model = RustForwardPassPerfModel.best_available(options | {"encoder_parallel": "tp" if has_images else None})
    for tokens in cases.PROMPTS:
        yield "prefill", 1, tokens, model.predict_prefill_latency(1, tokens)
    for requests, context in cases.BATCHES:
        yield "decode", requests, context, model.predict_decode_latency_total(requests, requests * context)
    for tokens in cases.IMAGES if has_images else ():
        patches = {"patch_tokens": PATCHES * tokens, "transformer_tokens": PATCHES * tokens}
        operations = model.vision_operations([{"sequences": 1, "images": 1, "output_tokens": tokens, **patches}])
        yield "encode", 1, tokens, sum(time for _, time, *_ in operations)


def main(file: str) -> None:
    subjects, points = (*cases.FITTED_MODELS, *cases.HELD_OUT_MODELS), []
    for card, subject in product(SYSTEMS, subjects):
        for tensor in subject.tensors:
            with suppress(*NO_TABLE):
                for step in steps(subject.name, card, tensor):
                    points.append((subject.name, card, tensor, *step))
    configs = {subject.name: read_config(subject.name) for subject in subjects}
    Path(file).write_text(json.dumps({"configs": configs, "points": points}))


if __name__ == "__main__":
    main(*sys.argv[1:])
