"""This module gives each container accelerators of its own, as a device plugin would."""

import os
import subprocess
from collections import Counter
from collections.abc import Mapping

from epd_operator.api.accelerators import maker_of
from epd_operator.api.units import parse_quantity
from epd_operator.local.objects import CannotRun, Manifest

# By the start of the resource's name. vLLM on ROCm wants its two variables to agree.
_SELECTORS = {
    "nvidia.com/": ("CUDA_VISIBLE_DEVICES",),
    "amd.com/": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "huawei.com/": ("ASCEND_RT_VISIBLE_DEVICES",),
}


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
