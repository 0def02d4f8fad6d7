"""Skips the suites that this machine cannot run, with the reason. In CI they fail instead."""

import functools
from pathlib import Path

import pytest

from rig import requirements

NEEDS = {
    "api": functools.cache(requirements.missing_for_control_plane),
    "cluster": functools.cache(requirements.missing_for_node),
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for suite, check in NEEDS.items():
        if item.path.is_relative_to(Path(__file__).parent / suite) and (missing := check()):
            refuse = functools.partial(pytest.fail, pytrace=False) if requirements.in_ci() else pytest.skip
            refuse(f"tests/{suite} needs {missing}")
