import json

import jsonschema
import pytest
import yaml

from epd_operator import crdgen as crd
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


def test_the_generated_files_are_current_and_small():
    for path, text in crd.files().items():
        assert (CHECKOUT / path).read_text() == text, f"{path} is stale: run `make crd`"
        assert len(text) < 150_000


def test_kubectl_explain_has_words_for_every_field(schema):
    assert [path for path, field in schema.items() if not field.get("description")] == [".metadata"]


def test_defaults_are_described_and_never_stored(schema):
    assert [path for path, field in schema.items() if "default" in field] == [".status"]
    assert schema[".spec.kvCache.bufferSize"]["description"].endswith("Default: 1Gi.")
    assert schema[".spec.engine.startupTimeout"]["description"].endswith("Default: 30m.")


def test_kubectl_get_shows_fields_that_exist(schema):
    columns = crd.definition()["spec"]["versions"][0]["additionalPrinterColumns"]
    paths = {column["name"]: column["jsonPath"] for column in columns if not column.get("priority")}
    assert {paths["Model"], paths["Topology"], paths["Pods"]} <= schema.keys()
    assert paths["Age"] == ".metadata.creationTimestamp"


def test_the_reference_has_a_row_for_every_field(schema):
    page = (CHECKOUT / crd.REFERENCE_FILE).read_text()
    outside_lists = [path[1:] for path in schema if path.startswith(".spec.") and "[]" not in path]
    assert [path for path in outside_lists if f"| `{path}` |" not in page] == []
    assert "| `spec.kvCache.bufferSize` | size | `1Gi` |" in page
    assert "| `spec.engine.env[].name` | text | required |" in page


@pytest.fixture(scope="module")
def editor():
    published = json.loads((CHECKOUT / crd.SCHEMA_FILE).read_text())
    validator = jsonschema.validators.validator_for(published, default=None)
    validator.check_schema(published)
    return validator(published)


def test_an_editor_accepts_the_examples_and_blank_fields(editor, resource):
    objects = [each for path in CHECKOUT.glob("examples/*.yaml") for each in yaml.safe_load_all(path.read_text())]
    blank = resource(router=None, engine={"accelerator": None}, kvCache={"bufferSize": 1e9, "controlTimeout": 0.5})
    for cluster in [blank | {"status": {}}, *(each for each in objects if each["kind"] == "EPDCluster")]:
        editor.validate(cluster)


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"decode": {"replica": 1}}, "decode"),
        ({"decode": {"replicas": True}}, "decode.replicas"),
        ({"encoder": None}, "encoder"),
        ({"engine": {"accelerator": "tpu"}}, "engine.accelerator"),
        ({"engine": {"image": "a b"}}, "engine.image"),
        ({"kvCache": {"bufferSize": "1GB"}}, "kvCache.bufferSize"),
        ({"kvCache": {"leaseTimeout": 0}}, "kvCache.leaseTimeout"),
        ({"kvCache": {"leaseTimeout": True}}, "kvCache.leaseTimeout"),
    ],
)
def test_an_editor_marks_a_mistake(editor, resource, spec, path):
    assert [error.json_path for error in editor.iter_errors(resource(**spec))] == [f"$.spec.{path}"]
