"""Names that only a rare state brings out. They are read from the source here, and other suites see them written."""

import ast
import re

import pytest

from compatibility.pins import assert_pinned, pinned
from rig.paths import CHECKOUT


def words_in(nodes):
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return set(filter(str.isidentifier, texts))


@pytest.mark.parametrize(
    ("surface", "package", "carriers"),
    [
        ("conditions", "operator/epd_operator/controller", ("Verdict", "Fault", "Obstacle")),
        ("router-reasons", "router/epd_router", ("EngineFailure",)),
    ],
)
def test_the_reasons_are_still_there(surface, package, carriers):
    """A new one is noticed only where it is given straight to a class that carries it."""
    nodes = [node for file in (CHECKOUT / package).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in carriers]
    given = words_in(arg for call in calls for arg in call.args)
    assert_pinned(surface, given | (words_in(nodes) & pinned(surface)))


def test_every_label_and_annotation_is_a_known_one():
    files = [file for pattern in ("*/epd_*/**/*.py", "*/epd_*/**/*.j2") for file in CHECKOUT.glob(pattern)]
    names = {name for file in files for name in re.findall(r"\bepd\.dev/[a-z][-a-z0-9]*", file.read_text())}
    assert_pinned("annotations", names - {"epd.dev/v1alpha1"})
