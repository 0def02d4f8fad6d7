"""This module fetches a model from the hub, unless the hub is unreachable and the model is cached."""

import json
import re
from glob import escape
from pathlib import Path

from epd_connector.pod.download import MAY_PASS, Failure, Model
from epd_connector.pod.download.cache import cached_snapshot, has_all, remove_abandoned
from epd_connector.pod.download.causes import TOKEN_FIELD, explain
from epd_connector.pod.download.files import INDEX, besides_weights, weights_of


def download(model: Model, download_dir: Path | None) -> str | None:
    """Fetch the model, and return its commit if engines can be given that as their revision."""
    from huggingface_hub import HfApi, constants, get_token

    if not re.fullmatch(r"[!-~]*", get_token() or ""):
        raise Failure(f"The token has spaces or characters that no token has; correct the Secret in {TOKEN_FIELD}.")
    # vLLM reads configs and processors from the hub's cache even when it has a --download-dir.
    hub_cache = Path(constants.HF_HUB_CACHE)
    caches = [hub_cache, download_dir] if download_dir else [hub_cache]
    hub = HfApi()
    try:
        # snapshot_download would hide this failure, and wait for a silent hub without end.
        commit = hub.model_info(model.repository, revision=model.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        files = hub.list_repo_files(model.repository, revision=commit)
    except Exception as error:
        is_away = constants.HF_HUB_OFFLINE or explain(error, model).status == MAY_PASS
        if is_away and (cached := cached_snapshot(model, caches)):
            print(f"The hub is out of reach, but {model.repository} is already here.")
            return _commit_for_engines(cached)
        raise

    for cache in caches:
        remove_abandoned(cache, model)
        snapshot = _fetch(model, besides_weights(files), cache, commit)
    # Only at main does vLLM go by the index. At a commit, which engines are then given, it fetches by pattern.
    listed = weights_of(model, files, snapshot / INDEX) if model.revision == "main" else []
    if weights := sorted({*listed, *weights_of(model, files, None)}):
        _fetch(model, weights, caches[-1], commit)
        print(f"{model.repository} is here, at commit {commit}.")
    else:
        print(f"{model.repository} is here, at commit {commit}, except for weights, which are left to vLLM's loader.")
    return _commit_for_engines(snapshot)


def _commit_for_engines(snapshot: Path) -> str | None:
    """Return the commit, or None for a speculator, whose revision vLLM also asks of its target's repository."""
    try:
        return None if "speculators_config" in json.loads((snapshot / "config.json").read_bytes()) else snapshot.name
    except (OSError, ValueError, TypeError):  # not every format has this file
        return snapshot.name


def _fetch(model: Model, files: list[str], cache: Path, commit: str | None) -> Path:
    from huggingface_hub import snapshot_download

    print(f"Fetching {len(files)} of the files of {model.repository} into {cache}.", flush=True)
    # By the revision and not the commit, so that the cache records which commit that is, for engines that are offline.
    patterns = [escape(file) for file in files]
    snapshot = Path(
        snapshot_download(model.repository, revision=model.revision, cache_dir=cache, allow_patterns=patterns)
    )
    if snapshot.name != commit or not has_all(snapshot, files):
        sentence = f"The hub changed or lost {model.repository} during the download"
        raise Failure(f"{sentence}; if that lasts, set spec.model.revision to a commit.", MAY_PASS)
    return snapshot
