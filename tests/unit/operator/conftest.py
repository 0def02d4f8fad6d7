import pytest

from epd_operator.render import render
from epd_operator.validation.validate import validate


@pytest.fixture(scope="session")
def resource():
    def build(**spec):
        spec = {"model": {"name": "org/qwen", "revision": "0" * 40}, "decode": {}, **spec}
        return {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "qwen"}, "spec": spec}

    return build


@pytest.fixture(scope="session")
def errors(resource):
    """The message of each field that is wrong."""
    return lambda **spec: {problem.path: problem.message for problem in validate(resource(**spec)).errors}


@pytest.fixture(scope="session")
def children(resource):
    """The rendered objects, by Kind/name."""

    def build(**spec):
        checked = validate(resource(**spec))
        assert not checked.errors
        return {f"{child['kind']}/{child['metadata']['name']}": child for child in render(checked.cluster, "runtime:1")}

    return build
