"""This module names the vLLM releases that we support. vLLM's connector interfaces change with each minor version."""

import re
import sys

from epd_connector.contracts.failures import logger

_MINOR = (0, 35)
SUPPORTED = f"vLLM >={_MINOR[0]}.{_MINOR[1]}.0,<{_MINOR[0]}.{_MINOR[1] + 1}"

# What a build from a checkout without tags calls itself.
_UNTAGGED = re.compile(r"dev|0\.[01]\.(0\.)?dev.*")


def is_supported(version: str) -> bool:
    """Pre-releases and local builds, such as 0.35.1rc1 and 0.35.0+cpu, count as their minor version."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return match is not None and (int(match[1]), int(match[2])) == _MINOR


def require_supported_vllm() -> None:
    """Raise if the vLLM that is loading this package is unsupported. It imports nothing from vLLM."""
    version = getattr(sys.modules.get("vllm"), "__version__", None)
    if version is None or is_supported(version):
        return
    if _UNTAGGED.fullmatch(version):
        logger.warning("vLLM %s names no release; epd_connector needs %s", version, SUPPORTED)
        return
    raise RuntimeError(
        f"epd_connector needs {SUPPORTED}, but this engine has vLLM {version}. "
        "Set spec.engine.image to an image with a supported version."
    )
