"""NIXL and Mooncake, in folders of their own. Other engines do not see them, which shows that they need neither."""

import ctypes.util
import shutil
import tempfile
from pathlib import Path

from hack.install import machine
from hack.install.engine import SOURCES
from hack.install.project import INSTALLER, conda_install, pin, scratch_venv, uv_install
from hack.install.steps import Step

from rig import paths

WANTED = SOURCES / "connectors.in"
PLUGIN = SOURCES / "nixl_plugin"
CONDA_PACKAGES = ["rdma-core=59.0", "libnuma=2.0.18"]
# Mooncake links to these even for TCP.
LIBRARIES = ["libibverbs.so.1", "libnl-3.so.200", "libnl-route-3.so.200", "libnuma.so.1"]


def libcurl():
    return None if ctypes.util.find_library("curl") else "libcurl, which Mooncake links to (Debian: libcurl4)"


def install_connector_packages(shell):
    shutil.rmtree(paths.CONNECTOR_PACKAGES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        where = ["--target", paths.CONNECTOR_PACKAGES, "--no-deps", "--reinstall"]
        uv_install(shell, scratch_venv(shell, scratch), *where, "--requirements", WANTED, PLUGIN.resolve())


def fetch_connector_libraries(shell):
    shutil.rmtree(paths.CONNECTOR_LIBRARIES, ignore_errors=True)
    paths.CONNECTOR_LIBRARIES.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        conda_install(shell, prefix := Path(scratch, "conda"), CONDA_PACKAGES)
        for name in LIBRARIES:
            shutil.copy(prefix / "lib" / name, paths.CONNECTOR_LIBRARIES)


STEPS = [
    Step(
        "Installing NIXL and Mooncake",
        install_connector_packages,
        paths.CONNECTOR_PACKAGES,
        [WANTED, PLUGIN, pin("nixl-cu13")],
        after=[INSTALLER],
        needs=[machine.linux_with_avx2, machine.python_for_vllm, libcurl],
    ),
    Step(
        "Fetching the RDMA libraries",
        fetch_connector_libraries,
        paths.CONNECTOR_LIBRARIES,
        [*CONDA_PACKAGES, *LIBRARIES],
        after=[INSTALLER],
    ),
]
