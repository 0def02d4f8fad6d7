"""These tests show that the resources which a release took still fit the schema, and cover all of it."""

import json

import jsonschema
import pytest
import yaml

from compatibility.pins import STORED, fields_in, leaves
from rig.paths import CHECKOUT

CRD = yaml.safe_load((CHECKOUT / "crds/epdclusters.epd.dev.yaml").read_text())["spec"]
SCHEMA = next(each for each in CRD["versions"] if each["name"] == "v1alpha1")["schema"]["openAPIV3Schema"]
FOR_EDITORS = json.loads((CHECKOUT / "schemas/epdcluster_v1alpha1.json").read_text())
RESOURCES = [each for file in (STORED / "resources").glob("*.yaml") for each in yaml.safe_load_all(file.read_text())]


@pytest.mark.parametrize("resource", sorted(RESOURCES, key=str), ids=lambda each: each["metadata"]["name"])
def test_a_stored_resource_fits_the_schema(resource):
    assert [error.message for error in jsonschema.Draft7Validator(FOR_EDITORS).iter_errors(resource)] == []


def test_the_stored_resources_use_every_field():
    used = {path for resource in RESOURCES for path, _ in leaves(resource)}
    unused = [
        path
        for path, _, _ in fields_in(SCHEMA)
        if path.startswith("spec")
        and not any(f"{each}.".startswith((f"{path.removesuffix('.*')}.", f"{path}[")) for each in used)
    ]
    assert not unused, "add a file to tests/compatibility/stored/resources that sets these"
