"""What stands in for a container's image: the caller's programs, environment and downloads."""

import os
import shutil
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from epd_operator.local.listeners import kept_on_loopback
from epd_operator.local.objects import CannotRun

_HUB_CACHES = ("HF_HOME", "HF_HUB_CACHE")


def command_line(name: str, arguments: list[str]) -> list[str]:
    if name == "python3":
        # Without -P, a module in the caller's working directory would replace the installed one.
        return [sys.executable, *(["-P"] if arguments[:1] == ["-m"] else []), *arguments]
    if found := shutil.which(name):
        return [found, *arguments]
    raise CannotRun(f"there is no `{name}` on PATH; install it, or activate the environment that has it")


def process_environment(variables: Mapping[str, str], temporary: Path) -> dict[str, str]:
    """A container's variables over the caller's. `temporary` holds the folders that end with the run."""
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
