"""Dynamo, in a folder of its own, because only the benchmark `reuse` needs it."""

import shutil

from hack.install.project import PROJECT, uv_install
from hack.install.steps import Shell, Step

from rig import paths

WANTED = paths.CHECKOUT / "hack" / "engine" / "dynamo.in"
PACKAGES = paths.RIG_HOME / f"dynamo-{paths.ENGINE_VENV.name}"


def install_dynamo(shell: Shell) -> None:
    shutil.rmtree(PACKAGES, ignore_errors=True)
    uv_install(shell, paths.VENV, "--target", PACKAGES, "--no-deps", "--no-build", "--requirements", WANTED)


STEP = Step("Installing Dynamo", install_dynamo, PACKAGES / "dynamo", [WANTED], after=[PROJECT])
