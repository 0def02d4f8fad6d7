"""The installers, and `.venv`: the project and its development tools, without torch or vLLM."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from hack.install import machine
from hack.install.steps import Step

from rig.paths import CHECKOUT, RIG_HOME, VENV, VENV_PACKAGES

CONSTRAINTS = CHECKOUT / "constraints.txt"
TOOLS = RIG_HOME / "tools"
UV = TOOLS / "bin" / "uv"


def pin(package):
    """The package's lines in the constraints, such as `uv==1.2.3`."""
    return "\n".join(re.findall(rf"^{package}==\S+", CONSTRAINTS.read_text(), re.MULTILINE))


def uv(shell, *args):
    cache = os.environ.get("UV_CACHE_DIR") or RIG_HOME / "uv-cache"
    shell(UV, *args, "--cache-dir", cache, env=_pip_settings() | dict(os.environ))


@functools.cache
def _pip_settings():
    """uv reads none of pip's settings, and a machine may reach only the mirror that they name."""
    listing = subprocess.run([TOOLS / "bin" / "python", "-m", "pip", "config", "list"], capture_output=True, text=True)
    found = dict(re.findall(r"^(?:global|install|:env:)\.(index-url|cert)='(.+)'$", listing.stdout, re.MULTILINE))
    if "UV_INDEX_URL" in os.environ:
        found.pop("index-url", None)
    return {{"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}[name]: value for name, value in found.items()}


def uv_install(shell, venv, *args):
    # Relative, because uv splits these two options at spaces.
    pins = ["--constraints", CONSTRAINTS.name, "--build-constraints", CONSTRAINTS.name]
    uv(shell, "pip", "install", "--python", venv / "bin" / "python", *pins, *args)


def scratch_venv(shell, scratch):
    venv = Path(scratch, "venv")
    uv(shell, "venv", "--python", sys.executable, venv)
    return venv


def conda_install(shell, prefix, packages):
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        uv_install(shell, venv := scratch_venv(shell, scratch), "py-rattler")
        private_cache = {**os.environ, "XDG_CACHE_HOME": scratch}
        shell(venv / "bin/python", "hack/kube/fetch_conda.py", prefix, *packages, env=private_cache)


def path_line(folder):
    """For a .pth file, in ASCII: Python 3.11 reads one in the locale's encoding, and does not start if it cannot."""
    return f"import os, site; site.addsitedir(os.fsdecode({os.fsencode(folder)!r}))\n"


def install_uv(shell):
    shell(sys.executable, "-m", "venv", "--clear", TOOLS)
    shell(TOOLS / "bin" / "python", "-m", "pip", "install", pin("uv"))


def install_project(shell):
    same_python = VENV_PACKAGES.exists() and (VENV / "bin" / "python").exists()
    if not same_python:
        uv(shell, "venv", "--clear", "--python", sys.executable, VENV)
    uv_install(shell, VENV, "--editable", ".", "--group", "dev")
    for file in VENV_PACKAGES.glob("*epd_operator.pth"):
        folders = file.read_text(encoding="utf-8").splitlines()
        file.write_text("".join(f"{folder}\n" if folder.isascii() else path_line(folder) for folder in folders))


INSTALLER = Step("Installing uv", install_uv, UV, [pin("uv")], needs=[machine.venv_module])
PROJECT = Step(
    "Installing the project into .venv",
    install_project,
    VENV / "bin" / "epd",
    [CHECKOUT / "pyproject.toml", CONSTRAINTS, machine.INTERPRETER],
    after=[INSTALLER],
)
