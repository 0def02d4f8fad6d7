"""What two engines must have in common before one may use the other's bytes."""

from collections.abc import Mapping
from pathlib import Path

from blake3 import blake3

Identity = Mapping[str, str]

_SAMPLE = 1 << 16
_SAMPLES = 16
_MODEL_FILES = frozenset({".json", ".safetensors", ".bin", ".pt", ".pth", ".gguf"})


def differences(mine: Identity, theirs: Identity) -> str:
    """Empty when the two are equal."""
    return "; ".join(
        f"{key} is {mine.get(key)!r} on the producer and {theirs.get(key)!r} on the consumer"
        for key in sorted({*mine, *theirs})
        if mine.get(key) != theirs.get(key)
    )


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
