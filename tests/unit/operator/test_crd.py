import pytest

from epd_operator import crd
from rig.paths import CHECKOUT


def fields(node, path):
    for name, field in node.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")
    for nested in {"items", "additionalProperties"} & node.keys():
        yield from fields(node[nested], f"{path}[]")


@pytest.fixture(scope="module")
def schema():
    return dict(fields(crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))


def test_the_committed_crd_and_the_charts_copy_are_current():
    for path, text in crd.files().items():
        assert (CHECKOUT / path).read_text() == text, f"{path} is stale: run `python -m epd_operator.crd`"
        assert len(text) < 150_000


def test_kubectl_explain_has_words_for_every_field(schema):
    assert [path for path, field in schema.items() if not field.get("description")] == [".metadata"]


def test_defaults_are_described_and_never_stored(schema):
    assert not [path for path, field in schema.items() if "default" in field]
    assert schema[".spec.kvCache.bufferSize"]["description"].endswith("Default: 1Gi.")
    assert schema[".spec.engine.startupTimeout"]["description"].endswith("Default: 30m.")
