"""This module builds a process's environment: its container's variables, by the kubelet's rules, over the caller's."""

import os
import re
import site
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from epd_operator.local.network import kept_on_loopback
from epd_operator.local.objects import CannotRun, Manifest, Objects

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_FIELD_PATH = re.compile(r"(\w+)\.(\w+)(?:\['(.+)'\])?")
_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE")


def expand(text: str, values: Mapping[str, str]) -> str:
    """Expand `$(NAME)` once. `$$` is one dollar sign, and an unknown reference stays as it is."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else values.get(match[1], match[0]), text)


@dataclass
class Variables:
    """This holds a container's variables, and remembers which are secret."""

    values: dict[str, str] = field(default_factory=dict)
    secret: set[str] = field(default_factory=set)
    """The names whose values came from a Secret."""

    def put(self, name: str, value: str | bytes | None, secret: bool = False) -> None:
        if value is None:
            return
        self.values[name] = os.fsdecode(value)
        if "\0" in self.values[name]:
            raise CannotRun(f"the variable {name} holds a NUL byte")
        self.secret = self.secret | {name} if secret else self.secret - {name}


def container_variables(container: Manifest, pod: Manifest, objects: Objects) -> Variables:
    variables = Variables()
    for source in container.get("envFrom", []):
        kind, reference = (
            ("Secret", source["secretRef"]) if "secretRef" in source else ("ConfigMap", source["configMapRef"])
        )
        for key, value in objects.data(kind, reference["name"], reference.get("optional", False)).items():
            variables.put(source.get("prefix", "") + key, value, secret=kind == "Secret")
    for entry in container.get("env", []):
        if source := entry.get("valueFrom"):
            variables.put(entry["name"], _look_up(entry["name"], source, pod, objects), "secretKeyRef" in source)
        else:
            variables.put(entry["name"], expand(entry.get("value", ""), variables.values))
    return variables


def _look_up(name: str, source: Manifest, pod: Manifest, objects: Objects) -> str | bytes | None:
    for key, kind in ("secretKeyRef", "Secret"), ("configMapKeyRef", "ConfigMap"):
        if reference := source.get(key):
            return objects.entry(kind, reference["name"], reference["key"], reference.get("optional", False))
    if "fieldRef" in source:
        return _pod_field(pod, source["fieldRef"]["fieldPath"])
    raise CannotRun(f"the variable {name} comes from a {next(iter(source))}, which needs a cluster; give it a value")


def _pod_field(pod: Manifest, path: str) -> str:
    if match := _FIELD_PATH.fullmatch(path):
        value = pod.get(match[1], {}).get(match[2])
        if match[3] and isinstance(value, dict):
            value = value.get(match[3], "")
        if isinstance(value, str):
            return value
    raise CannotRun(f"the pod's field {path} has no value outside a cluster")


def process_environment(variables: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """Return a container's variables over the caller's. `temporary` holds the folders that end with the run."""
    # The pod has a HOME of its own, so whatever is found through the caller's is named outright.
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's may raise)
    hub = os.path.expanduser(os.environ.get("HF_HOME") or f"{caches}/huggingface")  # noqa: PTH111
    found_through_home = {
        "XDG_CACHE_HOME": caches,
        "HF_HOME": hub,
        "HF_TOKEN_PATH": f"{hub}/token",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    inherited = found_through_home | dict(os.environ)

    # Weights that are downloaded into a temporary folder would be downloaded again on every run.
    own = {
        name: value
        for name, value in variables.items()
        if not (name in _HUB_CACHES and Path(value).is_relative_to(temporary))
    }
    if "HF_HOME" in own:
        inherited.pop("HF_HUB_CACHE", None)
    if own.get("PYTHONPATH") and inherited.get("PYTHONPATH"):
        own["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    return kept_on_loopback(inherited | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"} | own, variables, temporary)
