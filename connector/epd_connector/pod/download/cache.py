"""This module inspects and cleans the hub client's cache."""

import contextlib
import fcntl
import re
from collections.abc import Iterable
from pathlib import Path

from epd_connector.pod.download import Failure, Model
from epd_connector.pod.download.files import INDEX, besides_weights, matching, weights_of


def has_all(snapshot: Path, files: Iterable[str]) -> bool:
    return all((snapshot / file).is_file() for file in files)


def cached_snapshot(model: Model, caches: list[Path]) -> Path | None:
    """Return the folder of the model's commit, if all of it is there."""
    from huggingface_hub import snapshot_download

    try:
        for cache in caches:
            found = snapshot_download(
                model.repository, revision=model.revision, cache_dir=cache, local_files_only=True, ignore_patterns="*"
            )
            snapshot = Path(found)
            files = _cached_listing(model, cache, snapshot)
            if not files or not has_all(snapshot, besides_weights(files)):
                return None
        return snapshot if has_all(snapshot, weights_of(model, files, snapshot / INDEX)) else None
    except (OSError, Failure):
        return None


def _cached_listing(model: Model, cache: Path, snapshot: Path) -> list[str]:
    """Return the repository's files as far as the cache can tell, or none if it cannot."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with contextlib.suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(model.repository, revision=snapshot.name, cache_dir=cache)]
    # Older clients kept no listing. What such a copy lacks shows only in the kinds and the names of its files.
    files = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if not path.is_dir()}
    tokenizers = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken")
    if not (matching(files, "config.json", "params.json") and matching(files, *tokenizers)):
        return []
    for shard in filter(None, [re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,6})\.\w+)", file) for file in files]):
        first = 0 if f"{shard[1]}{0:0{len(shard[2])}}{shard[3]}" in files else 1
        files |= {f"{shard[1]}{first + number:0{len(shard[2])}}{shard[3]}" for number in range(int(shard[4]))}
    return sorted(files)


def remove_abandoned(cache: Path, model: Model) -> None:
    """Remove what a killed download left. The client does not, and a few tries would fill the volume."""
    folder = f"models--{model.repository.replace('/', '--')}"
    for partial in (cache / folder / "blobs").glob("*.incomplete"):
        lock = cache / ".locks" / folder / f"{partial.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError), lock.open("a") as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while another pod is writing that file
            partial.unlink()
