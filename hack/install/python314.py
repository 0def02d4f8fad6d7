"""Installs vLLM on Python 3.14, which the stock vLLM image has, so that the connector's tests can run there.

The venv holds vLLM, the CPU plugin and pytest, but not this project's dependencies. As in an engine's pod, the
connector is put on the path and has only what vLLM brings.
"""

import shutil

from hack.install import engine, machine
from hack.install.project import CONSTRAINTS, INSTALLER, conda_install, uv, uv_install
from hack.install.steps import Step

from rig import paths

CONDA_PACKAGES = ["python 3.14.* *_cp314"]  # not the free-threaded build
TEST_TOOLS = ["hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
REQUIREMENTS, EXCLUDES = engine.SOURCES / "requirements.in", engine.SOURCES / "excludes.txt"
CONDA = paths.PYTHON_314 / "conda"
VENV = paths.PYTHON_314 / "venv"
PACKAGES = VENV / "lib" / "python3.14" / "site-packages"
KERNELS = PACKAGES / "vllm" / engine.KERNELS.name


def fetch_python314(shell):
    shutil.rmtree(CONDA, ignore_errors=True)
    CONDA.parent.mkdir(parents=True, exist_ok=True)
    conda_install(shell, CONDA, CONDA_PACKAGES)


def install_vllm_on_python314(shell):
    uv(shell, "venv", "--allow-existing", "--python", CONDA / "bin" / "python", VENV)
    uv_install(shell, VENV, "--requirements", REQUIREMENTS, "--excludes", EXCLUDES, *TEST_TOOLS)


def install_plugin_on_python314(shell):
    uv_install(shell, VENV, "--reinstall", "--no-deps", (engine.SOURCES / "plugin").resolve())
    KERNELS.unlink(missing_ok=True)
    KERNELS.symlink_to(engine.KERNELS)  # they use Python's stable ABI, and the same release of torch


PYTHON = Step("Fetching Python 3.14", fetch_python314, CONDA / "bin" / "python", CONDA_PACKAGES, after=[INSTALLER])
VLLM = Step(
    "Installing vLLM and PyTorch on Python 3.14",
    install_vllm_on_python314,
    PACKAGES / "vllm",
    [REQUIREMENTS, EXCLUDES, CONSTRAINTS, *TEST_TOOLS],
    after=[PYTHON, engine.VLLM],  # the two share most wheels, which are then downloaded once
    needs=[machine.linux_with_avx2],
)
PLUGIN = Step(
    "Installing the CPU plugin on Python 3.14",
    install_plugin_on_python314,
    KERNELS,
    [engine.SOURCES / "plugin"],
    after=[VLLM, engine.COMPILED],
)
