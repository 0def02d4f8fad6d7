"""This module identifies the weights that an engine has loaded."""

import re
from pathlib import Path
from typing import Any

from blake3 import blake3

_SAMPLE = 1 << 16
_SAMPLES = 16
_MODEL_FILES = frozenset({".json", ".safetensors", ".bin", ".pt", ".pth", ".gguf"})


def commit_of(name: str, model: str, weights: str) -> str | None:
    """Return the commit of the repository `name`, the model on the command line, for later pods to load too.

    `model` is what vLLM has made of that name: offline a snapshot's folder, and for a speculator another repository,
    whose commit would be no revision of this one. `weights` is the engine's `loaded_weights`.
    """
    snapshots = f"/models--{name.replace('/', '--')}/snapshots/"
    commit = model.rpartition(snapshots)[2] if snapshots in model else weights.removeprefix(f"{name}@")
    return commit if re.fullmatch("[0-9a-f]{40}", commit) else None


def loaded_weights(model: Any) -> str:
    """Return the model with its commit, or a digest of its files, as a branch or a folder can change."""
    if Path(model.model).exists():
        return digest_model_files(Path(model.model))
    commit = getattr(model.revision, "resolved", None) or getattr(model.hf_config, "_commit_hash", None)
    return f"{model.model}@{commit or model.revision or 'main'}"


def digest_model_files(model: Path) -> str:
    """Tell two sets of local weights apart from their names, sizes and a megabyte spread over each file.

    Times are left out, because copies of one model on two nodes must agree.
    """
    digest = blake3()
    files = [model] if model.is_file() else sorted(p for p in model.iterdir() if p.suffix in _MODEL_FILES)
    for path in filter(Path.is_file, files):
        size = path.stat().st_size
        digest.update(repr((path.name, size)).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE))
    return digest.hexdigest(16)
