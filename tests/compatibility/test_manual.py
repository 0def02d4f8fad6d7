"""docs/compatibility.md, or a page that it links, names whatever is pinned."""

import re

import pytest

from compatibility.pins import SURFACE, pinned
from rig.paths import CHECKOUT

PAGE = CHECKOUT / "docs/compatibility.md"

# What the manual must name of each line. It leaves out a metric's prefix, and the parents of a repeated field.
NAMES = {
    "annotations": r".+",
    "children": r"^\w+|NAME(?:-[a-z]+(?= ))?|(?<=label )[^=]+",
    "commands": r"^epd \w+|(?<= )--?[a-z-]+|(?<=can be ).+|(?<=script ).+",
    "conditions": r".+",
    "connectors": r"^\w+|\w+(?= (?:integer|number|string|boolean|object))",
    "engine-metrics": r"(?<=_cache_)\w+|(?<==).+",
    "installed": r"(?<=alert )\w+",
    "operator": r"--\S+",
    "pods": r"(?<=container )\S+|(?<=volume )[a-z]+(?:-ssd|-hdd|-keys)?|(?<=port )[a-z]+(?:-[a-z]+)?|(?<=label )[^=]+",
    "router": r"(?<= )/\S+|(?<=header )\S+|(?<=error\.)\w+",
    "router-metrics": r"(?<=^epd_router_)\w+",
    "router-reasons": r".+",
    "spec": r"^\S+\.(\w+) (?!can)|can be (.+)",
    "status": r"^status\S*\.(\w+) |^column \d+ (\w+)|^(?:kind|group|version|shortNames\S+) (\S+)",
    "values": r"^\S+ (?!global|affinity\.)(?:\w+\.)*(\w+) ",
    "wire": r"version \d+",
}
NO_NAMES = {"caches", "handoff", "keys", "rules", "runtime"}


@pytest.fixture(scope="module")
def manual():
    linked = {PAGE.parent / name for name in re.findall(r"\]\(([\w-]+\.md)", PAGE.read_text())}
    return "\n".join(page.read_text() for page in {PAGE, *linked}).lower()


@pytest.mark.parametrize("surface", NAMES)
def test_the_manual_names_what_is_pinned(manual, surface):
    found = (match for line in pinned(surface) for match in re.finditer(NAMES[surface], line))
    names = {match[match.lastindex or 0] for match in found}
    assert names
    assert sorted(name for name in names if not re.search(rf"(?<!\w){re.escape(name.lower())}(?!\w)", manual)) == []


def test_the_page_names_every_file_of_pins():
    files = {file.stem for file in SURFACE.iterdir()}
    assert files == NAMES.keys() | NO_NAMES
    assert sorted(name for name in files if f"`{name}.txt`" not in PAGE.read_text()) == []
