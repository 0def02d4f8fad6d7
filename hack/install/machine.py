"""What the installation needs of the machine. Each check returns what is missing, or None."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from rig.paths import ENGINE_VENV, RIG_HOME

GIB = 1 << 30
ENGINE_DISK = 10 * GIB
DEMO_MEMORY = 11 * GIB
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
INTERPRETER = f"{sys.base_prefix} {platform.python_version()}"
PYTHON_HEADERS = Path(sysconfig.get_path("include"))


def venv_module():
    if not importlib.util.find_spec("ensurepip"):
        return "Python's venv module with pip (python3-venv on Debian and Ubuntu)"
    return None


def python_for_vllm():
    if sys.version_info >= (3, 15):
        return "Python 3.11 to 3.14, the versions that vLLM supports (choose one with `make PYTHON=...`)"
    return None


def python_headers():
    if not (PYTHON_HEADERS / "Python.h").exists():
        return "Python's C headers (python3-dev on Debian and Ubuntu, python3-devel on Fedora)"
    return None


def linux_with_avx2():
    if (system := (platform.system(), platform.machine())) != ("Linux", "x86_64"):
        return f"Linux on x86-64, for vLLM's CPU kernels (this is {' on '.join(system)})"
    library, version = platform.libc_ver()
    if library != "glibc" or [int(part) for part in version.split(".")[:2]] < [2, 31]:
        return "glibc 2.31 or later, for the wheels of vLLM and its dependencies"
    if "avx2" not in Path("/proc/cpuinfo").read_text().split():
        return "a CPU with AVX2, for vLLM's CPU kernels"
    return None


def compiler():
    if not shutil.which("g++"):
        return "g++, to compile vLLM's CPU kernels"
    probe = ["g++", "-std=gnu++20", "-fopenmp", "-fsyntax-only", "-xc++", "-"]
    if subprocess.run(probe, input=b"#include <omp.h>\n#include <span>\n", capture_output=True).returncode:
        return "a g++ with C++20 and OpenMP (version 12 is known to work)"
    return None


def disk_for_engine():
    if ENGINE_VENV.exists():
        return None
    nearest = next(folder for folder in [RIG_HOME, *RIG_HOME.parents] if folder.exists())
    if (free := shutil.disk_usage(nearest).free) < ENGINE_DISK:
        return f"{ENGINE_DISK // GIB} GiB of disk in {RIG_HOME}, which has {free / GIB:.1f} (EPD_RIG_HOME moves it)"
    return None


def memory():
    """Bytes: the machine's, or the container's limit if that is lower."""
    limits = [text for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdecimal()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, limits)])


def memory_for_engines():
    if (size := memory()) < DEMO_MEMORY:
        return f"{DEMO_MEMORY // GIB} GiB of memory, to run three engines at once (it has {size / GIB:.1f})"
    return None
