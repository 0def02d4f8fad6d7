"""This module builds a process's environment as a kubelet and a device plugin would, over the caller's."""

import os
import re
import site
import subprocess
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from epd_operator.api.accelerators import maker_of
from epd_operator.api.units import parse_quantity
from epd_operator.local.network import kept_on_loopback
from epd_operator.local.objects import CannotRun, Manifest, Objects

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_FIELD_PATH = re.compile(r"(\w+)\.(\w+)(?:\['(.+)'\])?")
_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE")
# By the start of the resource's name. vLLM on ROCm wants its two variables to agree.
_SELECTORS = {
    "nvidia.com/": ("CUDA_VISIBLE_DEVICES",),
    "amd.com/": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "huawei.com/": ("ASCEND_RT_VISIBLE_DEVICES",),
}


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


class Devices:
    """This hands out the machine's accelerators in order, each to one container."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()

    def take(self, container: Manifest, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that confine a container to its devices. One that sets them itself keeps its choice."""
        chosen: dict[str, str] = {}
        for resource, amount in container.get("resources", {}).get("limits", {}).items():
            count = int(parse_quantity(amount)) if maker_of(resource) else 0
            for vendor, names in _SELECTORS.items():
                if count and resource.startswith(vendor) and not any(name in variables for name in names):
                    chosen |= dict.fromkeys(names, ",".join(self._next(vendor, count)))
        return chosen

    def _next(self, vendor: str, count: int) -> list[str]:
        first = self._taken[vendor]
        self._taken[vendor] = needed = first + count
        present = _present(vendor)
        if present is None:
            return [str(index) for index in range(first, needed)]
        if needed > len(present):
            raise CannotRun(
                f"the pods need at least {needed} accelerators and {len(present)} can be used here; run fewer, "
                f"or let pools share one by setting {_SELECTORS[vendor][0]} in their env"
            )
        return present[first:needed]


def _present(vendor: str) -> list[str] | None:
    """Return the devices that the caller may use, or None if there is no telling."""
    for name in _SELECTORS[vendor]:
        if name in os.environ:
            return [device.strip() for device in os.environ[name].split(",") if device.strip() not in ("", "-1")]
    if vendor != "nvidia.com/":
        return None
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        raise CannotRun(
            "nvidia-smi finds no GPU here; set spec.engine.accelerator to cpu, or name GPUs in CUDA_VISIBLE_DEVICES"
        ) from None
