"""The routers that the benchmark compares ours with."""

import shutil
from pathlib import Path

from hack.install.engine import LINKED, SOURCES, vllm_sources
from hack.install.project import pin, uv_install
from hack.install.steps import Step

from rig import paths

WANTED = SOURCES / "rivals.in"


def install_rivals(shell):
    shutil.rmtree(paths.RIVAL_PACKAGES, ignore_errors=True)
    uv_install(shell, paths.VENV, "--target", paths.RIVAL_PACKAGES, "--no-deps", "--requirements", WANTED)
    (proxy,) = (read() for parts, read in vllm_sources(shell) if Path(*parts).name == paths.EXAMPLE_PROXY.name)
    paths.EXAMPLE_PROXY.write_bytes(proxy)


STEP = Step(
    "Fetching vllm-router and vLLM's example proxy",
    install_rivals,
    paths.EXAMPLE_PROXY,
    [WANTED, pin("vllm")],
    after=[LINKED],
)
