"""The resource's schema, and resources that a release has taken."""

import hashlib
import json

import jsonschema
import pytest
import yaml

from compatibility.pins import STORED, assert_pinned, described, fields_in, leaves
from epd_operator.api.cluster import topology
from rig.paths import CHECKOUT

CRD = yaml.safe_load((CHECKOUT / "crds/epdclusters.epd.dev.yaml").read_text())["spec"]
SCHEMA = next(each for each in CRD["versions"] if each["name"] == "v1alpha1")["schema"]["openAPIV3Schema"]
FOR_EDITORS = json.loads((CHECKOUT / "schemas/epdcluster_v1alpha1.json").read_text())
RESOURCES = [each for file in (STORED / "resources").glob("*.yaml") for each in yaml.safe_load_all(file.read_text())]


def fields(section):
    """The API server fills in no default of the spec, so those come from the editors' schema."""
    defaults = {path: field.get("default") for path, field, _ in fields_in(FOR_EDITORS)}
    for path, field, required in fields_in(SCHEMA):
        if path.startswith(section):
            yield from described(path, {"default": defaults.get(path)} | field, required)


def test_the_spec_has_its_fields():
    assert_pinned("spec", fields("spec"))


def test_the_kind_has_its_names_columns_and_status():
    facts = [f"group {CRD['group']}", f"scope {CRD['scope']}"]
    facts += [f"{path} {name}" for path, name in leaves(CRD["names"])]
    for version in CRD["versions"]:
        facts += [f"version {version['name']} served={version['served']} storage={version['storage']}"]
        facts += [f"subresource {name}" for name in version["subresources"]]
        for place, column in enumerate(version["additionalPrinterColumns"], 1):
            facts += [f"column {place} {column['name']} {column['jsonPath']} priority={column.get('priority', 0)}"]
    for roles in "decode", "encoder decode", "prefill decode", "encoder prefill decode":
        facts += [f"status.topology is {topology(roles.split())} with {roles}"]
    assert_pinned("status", [*facts, *fields("status")])


def test_the_api_server_refuses_no_more_than_it_did():
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    facts = []
    for path, field, _ in [("metadata.name", SCHEMA, False), *fields_in(SCHEMA)]:
        for rule in field.get("x-kubernetes-validations", ()):
            facts += [f"{path}{rule.get('fieldPath', '')} rule {digest(rule['rule'])}"]
        facts += [
            f"{path} pattern {digest(one['pattern'])}" for one in (field, *field.get("allOf", ())) if "pattern" in one
        ]
        facts += [f"{path} {key} {field[key]}" for key in ("format", "x-kubernetes-list-type") if key in field]
    assert_pinned("rules", facts)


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
