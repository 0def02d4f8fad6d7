"""Finds the hub commit that an engine has loaded, which the operator gives to later pods as their revision."""

import re


def commit_of(name: str, model: str, weights: str) -> str | None:
    """Returns a commit of the repository `name`, which is the model on the command line.

    `model` is what vLLM has made of that name: offline a snapshot's folder, and for a speculator another repository,
    whose commit would be no revision of this one. `weights` is the engine's `loaded_weights`.
    """
    snapshots = f"/models--{name.replace('/', '--')}/snapshots/"
    commit = model.rpartition(snapshots)[2] if snapshots in model else weights.removeprefix(f"{name}@")
    return commit if re.fullmatch("[0-9a-f]{40}", commit) else None
