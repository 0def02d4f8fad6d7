"""This module renders the ConfigMap from which each engine, as it starts, reads the revision that it is to load.

An entry holds the revision as the user wrote it until its commit is known, and then that commit. Pod templates name
only the entry, so learning the commit restarts nothing and leaves the fingerprint as it is.
"""

import hashlib
from collections.abc import Iterable, Mapping

from epd_connector.contracts.labels import MODEL_ANNOTATION
from epd_operator.render.names import Names
from epd_operator.render.templating import Object, fill

ROLE = "commits"


def commits_config_map(names: Names, refs: Iterable[str], commits: Mapping[str, str]) -> Object:
    """Return the ConfigMap, with an entry for each of `refs`. vLLM reads an empty --revision as none."""
    data = {entry_of(ref): commits.get(ref) or ref.partition("@")[2] for ref in sorted(refs)}
    (config_map,) = fill("commits.yaml.j2", names=names, role=ROLE, data=data)
    return config_map


def from_commits(names: Names, ref: str) -> Object:
    """Return the variable's source. It is not optional, so a pod waits for a lost entry and does not guess."""
    return {"configMapKeyRef": {"name": names.child(ROLE), "key": entry_of(ref)}}


def entry_of(ref: str) -> str:
    """Return a digest, as a ConfigMap's key cannot hold a slash."""
    return hashlib.sha256(ref.encode()).hexdigest()[:16]


def model_ref_of(pod: Object) -> str | None:
    """Return the model and revision whose entry a pod, or a pod template, reads."""
    ref: str | None = pod.get("metadata", {}).get("annotations", {}).get(MODEL_ANNOTATION)
    return ref
