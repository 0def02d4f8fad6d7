"""The manual's links lead somewhere, and its resources are valid."""

import re

import pytest
import yaml

from epd_operator.spec import Spec, review
from epd_operator.spec.field_tree import fields_of
from rig.paths import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_files_and_headings_that_exist(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def resources(page):
    """A block may show a whole resource, its spec, or some of the spec's fields."""
    for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text()):
        for shown in filter(None, yaml.safe_load_all(block)):
            if "kind" not in shown and ("spec" in shown or fields_of(Spec).keys() & shown):
                spec = {"model": {"name": "/models/qwen"}, "decode": {}} | shown.get("spec", shown)
                yield {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "a"}, "spec": spec}
            elif "kind" in shown and shown["kind"] == "EPDCluster":
                yield shown


def test_every_resource_that_is_shown_is_valid():
    errors = [(page.name, review(resource).errors) for page in PAGES for resource in resources(page)]
    assert errors
    assert [found for found in errors if found[1]] == []
