"""aisimulate, in a folder of its own, because only the check of the estimated step times needs it."""

import shutil

from hack.install.project import PROJECT, uv_install
from hack.install.steps import Shell, Step

from rig import paths

WANTED = paths.CHECKOUT / "hack" / "engine" / "aisimulate.in"
PACKAGES = paths.RIG_HOME / f"aisimulate-{paths.ENGINE_VENV.name}"


def install_aisimulate(shell: Shell) -> None:
    shutil.rmtree(PACKAGES, ignore_errors=True)
    uv_install(shell, paths.VENV, "--target", PACKAGES, "--no-deps", "--no-build", "--requirements", WANTED)


STEP = Step("Installing aisimulate", install_aisimulate, PACKAGES / "aisimulate_core", [WANTED], after=[PROJECT])
