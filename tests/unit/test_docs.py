"""The manual's links lead somewhere, its resources are valid, and what it names or quotes exists."""

import ast
import functools
import json
import re

import jsonschema
import pytest
import typer
import yaml

from epd_connector.contracts.failures import Reason
from epd_connector.disk.faults import Fault
from epd_connector.transport.stats import DISK_METRICS, METRICS, TRANSFER_METRICS
from epd_operator.api.cluster import Spec
from epd_operator.api.status import Status
from epd_operator.cli.app import app
from epd_operator.validation.field_tree import fields_of, section_in
from epd_operator.validation.validate import validate
from rig.monitoring import TARGET_LABELS
from rig.paths import CHECKOUT

README, DOCS = CHECKOUT / "README.md", CHECKOUT / "docs"
PAGES = [README, CHECKOUT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
PACKAGES = [CHECKOUT / path for path in ("operator/epd_operator", "router/epd_router", "connector/epd_connector")]
FOLDERS = "benchmarks", "charts", "connector", "crds", "deploy", "examples", "hack", "operator", "router", "schemas"
OTHER_PROGRAMS_KEYS = {"externalRules"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def blocks(page, language):
    return re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text())


def quoted(text):
    return [" ".join(words.split()) for words in re.findall(r"`([^`]+)`", text)]


def section(page, heading):
    return re.search(rf"(?ms)^#+ {heading}\n(.*?)(?=^#|\Z)", prose(page))[1]


def column(text, head):
    """What is quoted under that head, in every table that has it."""
    found = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
        heads, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if head in heads:
            found += [words for row in rows for words in quoted(row[heads.index(head)])]
    return found


@functools.cache
def product_strings():
    files = (file for package in PACKAGES for file in package.rglob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


# Links


def links(page):
    return re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))


def leads_somewhere(target, anchor):
    if not (anchor and target.is_file()):
        return target.exists() and not anchor
    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_name_files_and_headings_that_exist(page):
    parts = (link.partition("#") for link in links(page))
    assert [
        f"{path}#{anchor}"
        for path, _, anchor in parts
        if not leads_somewhere(page.parent / path if path else page, anchor)
    ] == []


def test_the_readme_links_to_every_page():
    assert {page.name for page in PAGES[1:]} <= {link.removeprefix("docs/").partition("#")[0] for link in links(README)}


def test_pages_that_the_code_and_the_charts_name_exist():
    files = [file for folder in (*FOLDERS, "tests") for file in (CHECKOUT / folder).rglob("*") if file.is_file()]
    named = {
        (str(file.relative_to(CHECKOUT)), path, anchor)
        for file in [*files, CHECKOUT / "Makefile", CHECKOUT / "Containerfile"]
        if file.suffix != ".pyc"
        for path, anchor in re.findall(r"(docs/[\w-]+\.(?:md|svg))(?:#([\w-]+))?", file.read_text(errors="replace"))
    }
    assert named
    assert [found for found in named if not leads_somewhere(CHECKOUT / found[1], found[2])] == []


@each_page
def test_paths_in_the_checkout_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)}|tests)/[\w./-]*\w(?![\w*-])", page.read_text())
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_the_source_has_the_modules_that_the_architecture_names():
    rows = [quoted(row) for row in section(DOCS / "architecture.md", "The source").splitlines() if row[:3] == "| `"]
    assert [CHECKOUT / row[0] for row in rows] == PACKAGES
    named = [CHECKOUT / package / name for package, *names in rows for name in names if name.endswith(("/", ".py"))]
    assert [path for path in named if not path.exists()] == []


# Resources


def whole(spec):
    spec = {"model": {"name": "/models/qwen"}, "decode": {}} | spec
    return {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "a"}, "spec": spec}


def mistakes_in_values(chart, values):
    folder = CHECKOUT / "charts" / chart
    schema = jsonschema.Draft7Validator(json.loads((folder / "values.schema.json").read_text()))
    # Helm lays values over the chart's own, which supply what is required.
    return [error.message for error in schema.iter_errors(values) if error.validator != "required"]


def mistakes(shown):
    """A block shows an object, a spec or some of its fields, or a chart's values. Anything else is a typo."""
    if "kind" in shown:
        return validate(shown).errors if shown["kind"] == "EPDCluster" else []
    if "spec" in shown:
        return [*validate(whole(shown["spec"])).errors, *mistakes_in_values("epd-cluster", shown)]
    if fields_of(Spec).keys() & shown:
        return validate(whole(shown)).errors
    return [] if shown.keys() <= OTHER_PROGRAMS_KEYS else mistakes_in_values("epd-operator", shown)


def documents(page):
    return [shown for block in blocks(page, "ya?ml") for shown in yaml.safe_load_all(block) if shown]


@each_page
def test_every_resource_that_is_shown_is_valid(page):
    assert [mistake for shown in documents(page) for mistake in mistakes(shown)] == []


@pytest.mark.parametrize(
    "shown",
    [
        "decoder: {}",
        "decode: {replica: 2}",
        "spec: {kvCache: {bufferSize: 1GB}}",
        "{spec: {}, httpRoutes: {}}",
        "monitoring: {alert: {}}",
    ],
)
def test_a_typo_in_a_block_would_be_noticed(shown):
    assert mistakes(yaml.safe_load(shown))


def test_the_readme_shows_the_smallest_example():
    assert documents(README) == [yaml.safe_load((CHECKOUT / "examples/e-p-d.yaml").read_text())]


def test_every_example_is_listed():
    listed = column(section(DOCS / "resource.md", "Examples"), "File in `examples/`")
    assert sorted(listed) == sorted(file.name for file in (CHECKOUT / "examples").glob("*.yaml"))


def test_the_sizing_example_has_the_floors_that_the_checks_work_out():
    page = DOCS / "sizing.md"
    spec = documents(page)[0]["spec"]
    for role in "encoder", "prefill", "decode":
        spec[role]["resources"]["limits"]["memory"] = "4Gi"
    errors = [str(error) for error in validate(whole(spec)).errors]
    floors = [re.search(r"= (\w+), besides", error)[1] for error in errors]
    assert f"| **The floor** | | {' | '.join(floors)} |" in page.read_text()
    assert errors[-1] in [" ".join(block.split()) for block in blocks(page, "text")]


# Names


def is_field(root, steps):
    fields = fields_of(root)
    if steps[0] not in fields:
        return False
    inner = section_in(fields[steps[0]])
    if steps[0] == "pools":  # by role
        steps = steps[1:]
    return not (steps[1:] and inner) or is_field(inner, steps[1:])


@each_page
def test_field_paths_exist(page):
    """A path may leave out `spec`, and begin at any section."""
    sections, left = {"spec": [Spec], "status": [Status]}, [Spec]
    while left:
        for name, field in fields_of(left.pop()).items():
            if inner := section_in(field):
                sections.setdefault(name, []).append(inner)
                left.append(inner)
    paths = [re.match(r"(\w+)((?:\.\w+)+)(?:$|: )", words.replace("[]", "")) for words in quoted(prose(page))]
    assert [
        path[0]
        for path in paths
        if path and path[1] in sections and not path[2].endswith((".py", ".yaml", ".json", ".md", ".txt"))
        if not any(is_field(root, path[2].replace("POOL", "decode").split(".")[1:]) for root in sections[path[1]])
    ] == []


def series(metrics):
    return {name if metric.gauge else f"{name}_total" for name, metric in metrics.items()}


def router_series():
    source = "".join(file.read_text() for file in PACKAGES[1].rglob("*.py"))
    found = re.findall(r'(Counter|Gauge|Histogram)\(\s*"epd_router_(\w+)"', source)
    return {f"{name}_total" if kind == "Counter" else name for kind, name in found}


@each_page
def test_metrics_exist(page):
    known = {f"epd_router_{name}" for name in router_series()} | TARGET_LABELS
    known |= {f"epd_{cache}_cache_{name}" for cache in ("encoder", "kv") for name in series(METRICS)}
    named = re.findall(r"\bepd_(?:router|encoder_cache|kv_cache|dev)_\w*[a-z]\b", page.read_text())
    assert set(named) - known == set()
    assert {name for name in quoted(prose(page)) if re.fullmatch(r"disk_\w+_(total|bytes)", name)} <= series(METRICS)


def test_monitoring_lists_every_metric():
    tables = {"The router": router_series(), "Transfers": series(TRANSFER_METRICS), "Disks": series(DISK_METRICS)}
    assert {heading: set(column(section(DOCS / "monitoring.md", heading), "Name")) for heading in tables} == tables


def commands(page):
    return quoted(prose(page)) + [line for block in blocks(page, "sh") for line in block.splitlines()]


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"(?m)^([a-z-]+):", (CHECKOUT / "Makefile").read_text()))
    assert {found[1] for line in commands(page) if (found := re.match(r"make ([a-z-]+)", line))} - targets == set()


@each_page
def test_epd_commands_and_their_options_exist(page):
    known = typer.main.get_command(app).commands
    for line in commands(page):
        for name, rest in re.findall(r"(?:^|\| |kubectl |bin/)epd ([a-z]+)([^|#]*)", line):
            assert name in known, line
            options = {"--help", *(option for parameter in known[name].params for option in parameter.opts)}
            assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", rest)) <= options, line


# Troubleshooting


def test_troubleshooting_quotes_what_the_product_says():
    text = prose(DOCS / "troubleshooting.md")
    messages = [*column(text, "Message"), *(words for words in quoted(text) if "…" in words)]
    pieces = {piece.strip() for message in messages for piece in message.split("…")}
    assert len(pieces) > 50
    assert [piece for piece in pieces if not any(piece in string for string in product_strings())] == []


def test_troubleshooting_has_every_reason_and_no_other():
    text = prose(DOCS / "troubleshooting.md")
    source = "".join(file.read_text() for package in PACKAGES for file in package.rglob("*.py"))
    faults = re.findall(r'\b(?:Fault|Obstacle|EngineFailure)\(\s*"(\w+)"', source)
    assert {*Reason, *Fault, *faults} - set(quoted(text)) == set()
    assert {*column(text, "Reason"), *column(text, "`reason`")} - product_strings() == set()
