"""atheris, in a folder of its own, because only `make fuzz` needs it and it has no wheel for some machines."""

import shutil

from hack.install.project import PROJECT, uv_install
from hack.install.steps import Step

from rig import paths

WANTED = paths.CHECKOUT / "hack" / "fuzz" / "requirements.in"


def install_fuzzer(shell):
    shutil.rmtree(paths.FUZZER_PACKAGES, ignore_errors=True)
    uv_install(shell, paths.VENV, "--target", paths.FUZZER_PACKAGES, "--requirements", WANTED)


STEP = Step("Installing atheris", install_fuzzer, paths.FUZZER_PACKAGES / "atheris", [WANTED], after=[PROJECT])
