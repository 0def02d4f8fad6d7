"""The project as a stranger gets it: built, and installed away from the checkout, under a path with spaces."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hack.install.project import TOOLS, uv, uv_install

from install.stranger import NOBODY, Stranger
from rig.paths import CHECKOUT

NOT_SOURCE = shutil.ignore_patterns(".git", ".venv", "build", "dist", ".*_cache", ".hypothesis", "__pycache__")


def shell(*argv, cwd=CHECKOUT, env=os.environ):
    # In a Git hook, these variables would point every command at the checkout's own repository.
    env = {name: value for name, value in env.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, umask=0o022, timeout=600)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[-5000:]


@pytest.fixture(scope="session")
def python():
    """Root's Python may lie where no other user can read it, and then the machine's own is taken."""
    for candidate in sys.executable, "/usr/bin/python3":
        probe = ["env", candidate, "-I", "-c", "import ensurepip, tomllib"]
        if subprocess.run(probe, capture_output=True, timeout=60, **NOBODY).returncode == 0:
            return candidate
    pytest.fail("tests/install needs a Python 3.11 or later that users other than root can run", pytrace=False)


@pytest.fixture(scope="session")
def place():
    """Not under pytest's own folders, which only their owner can enter, and short enough to hold a TMPDIR."""
    with tempfile.TemporaryDirectory(prefix="epd é ", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def repository(place):
    """The working tree as one commit, with a module by which its connector can be told from the checkout's."""
    copy = shutil.copytree(CHECKOUT, place / "the source", ignore=NOT_SOURCE, symlinks=True)
    (copy / "connector/epd_connector/only_in_the_copy.py").touch()
    (copy / "stray notes.txt").touch()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "--all"], [*author, "commit", "--message=all"]:
        shell("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def built(place, repository):
    """uv builds the wheel from the source archive, which shows that the archive is whole."""
    uv(shell, "build", repository, "--python", sys.executable, "--build-constraints=constraints.txt", "-o", place)
    return place


@pytest.fixture(scope="session")
def sdist(built):
    return next(built.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(built):
    return next(built.glob("*.whl"))


@pytest.fixture(scope="session")
def from_the_wheel(place, python, wheel):
    venv = place / "wheel venv"
    shell(python, "-m", "venv", "--without-pip", venv)
    uv_install(shell, venv, wheel)
    return Stranger(venv)


@pytest.fixture(scope="session")
def from_git(place, python, repository):
    """pip clones, builds and installs the project. uv fetches the dependencies, which pip is far slower at."""
    venv = place / "git venv"
    shell(python, "-m", "venv", "--without-pip", venv)
    uv_install(shell, venv, "--requirements=pyproject.toml")
    pip = [TOOLS / "bin/python", "-m", "pip", "--python", venv / "bin/python"]
    pinned = os.environ | {"PIP_CONSTRAINT": (CHECKOUT / "constraints.txt").as_uri()}  # it reaches the build too
    shell(*pip, "install", "--no-compile", f"git+{repository.as_uri()}", cwd=place, env=pinned)
    return Stranger(venv)


@pytest.fixture(params=["from_the_wheel", "from_git"])
def stranger(request):
    return request.getfixturevalue(request.param)
