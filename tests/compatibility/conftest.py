import importlib
from collections import defaultdict
from importlib.metadata import entry_points

import pytest
import yaml
from typer.testing import CliRunner

from compatibility.pins import STORED


@pytest.fixture(scope="session")
def app():
    """The typer application, from wherever the installed command is."""
    return importlib.import_module(entry_points(group="console_scripts")["epd"].module).app


@pytest.fixture(scope="session")
def epd(app):
    return lambda *args, stdin=None: CliRunner().invoke(app, list(map(str, args)), input=stdin, catch_exceptions=False)


@pytest.fixture(scope="session")
def rendered(epd):
    """What `epd render` prints for the stored resources, by their names."""
    children = defaultdict(list)
    for file in sorted((STORED / "resources").glob("*.yaml")):
        result = epd("render", file, "--runtime-image=runtime:1")
        assert result.exit_code == 0, f"BREAK: a resource that a release took is refused:\n{result.stderr}"
        for child in yaml.load_all(result.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            children[child["metadata"]["labels"]["epd.dev/cluster"]].append(child)
    return children


@pytest.fixture(scope="session")
def left_behind():
    """What the first release left on an API server, by Kind/name."""
    objects = [yaml.safe_load(file.read_text()) for file in (STORED / "cluster").glob("*.yaml")]
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}
