"""`python -m benchmarks.step_times.probe FILE` writes aisimulate's time for every case into a JSON file.

It runs with aisimulate on its path. A step for which aisimulate has no measured table is left out.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import aisimulate_core
from aisimulate_core.sdk.rust_engine_step import RustForwardPassPerfModel

from benchmarks.step_times import cases

CONFIGS = Path(aisimulate_core.__file__).parent / "model_configs"
SYSTEMS = {"h100": "h100_sxm", "h200": "h200_sxm", "b200": "b200_sxm", "a100": "a100_sxm", "l40s": "l40s"}
NO_TABLE = ValueError, RuntimeError
QWEN_FP8 = {
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
}
PATCHES = 4
"""In one token of Qwen3-VL."""


def write_config(name: str, folder: Path) -> dict:
    """Put a model's files into a folder, because aisimulate would download some if it were given only a name.

    Return the config.json, with the quantization that ModelOpt keeps in a file beside it.
    """
    stem = name.replace("/", "--")
    if (own := CONFIGS / f"{stem}_config.json").exists():
        config = json.loads(own.read_text())
    else:
        config = json.loads((CONFIGS / f"{stem.removesuffix('-FP8')}_config.json").read_text()) | QWEN_FP8
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if (beside := CONFIGS / f"{stem}_hf_quant_config.json").exists():
        shutil.copyfile(beside, folder / "hf_quant_config.json")
        algorithm = json.loads(beside.read_text())["quantization"]["quant_algo"]
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    return config


def steps(folder: Path, card: str, tensor: int) -> Iterator[tuple[str, int, int, float]]:
    """Yield each step's kind, requests, tokens of each request, and milliseconds."""
    has_images = "-VL-" in folder.name and card != "a100"
    options = {"model": str(folder), "system": SYSTEMS[card], "backend": "vllm", "worker_type": "aggregated"}
    options |= {"estimation_mode": "op_level", "database_mode": "SILICON", "tp": tensor}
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
    with TemporaryDirectory() as parent:
        configs = {subject.name: write_config(subject.name, Path(parent, subject.name)) for subject in subjects}
        for card, subject in product(SYSTEMS, subjects):
            for tensor in subject.tensors:
                with suppress(*NO_TABLE):
                    for step in steps(Path(parent, subject.name), card, tensor):
                        points.append((subject.name, card, tensor, *step))
    Path(file).write_text(json.dumps({"configs": configs, "points": points}))


if __name__ == "__main__":
    main(*sys.argv[1:])
