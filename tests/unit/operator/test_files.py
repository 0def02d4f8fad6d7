"""Files as people save them, through `epd validate` and `epd render`."""

import io
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from epd_operator.cli.app import app
from epd_operator.documents import dump_documents, read_source

GOOD = """\
apiVersion: epd.dev/v1alpha1
kind: EPDCluster
metadata:
  name: qwen
spec:
  model: {volume: {claimName: models},
    name: /models/é😀}
  prefill:
    replicas: 2
  decode:
    replicas: 2
  kvCache:
    bufferSize: 1000000000
"""
BODY = yaml.safe_load(GOOD)
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"
JSON = json.dumps(BODY, indent="\t")
OTHER_JSON = json.dumps(yaml.safe_load(OTHER))
BOM = "\ufeff"
TEN_MIB = 10 << 20


def epd(command, content):
    return CliRunner().invoke(app, [command, "-"], input=content if isinstance(content, bytes) else content.encode())


def errors(content):
    result = epd("validate", content)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    return [line.removeprefix("error: <stdin>:") for line in result.stderr.splitlines()]


SAVED = {
    "utf-8 mark": BOM + GOOD,
    "utf-16": GOOD.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big end": (BOM + GOOD).encode("utf-16-be"),
    "json from powershell": JSON.replace("\n", "\r\n").encode("utf-16"),
    "tabs that indent nothing": GOOD.replace("kind: ", "kind:\t").replace(": 2", ": 2\t").replace("qwen", "qwen\t# c"),
    "crlf": GOOD.replace("\n", "\r\n"),
    "cr": GOOD.replace("\n", "\r"),
    "cat, mark before the separator": f"{BOM}{OTHER}{BOM}---\n{GOOD}",
    "cat, mark after the separator": f"{BOM}{OTHER}---\n{BOM}{GOOD}",
    "directive and empty documents": f"%YAML 1.1\n---\n# nothing\n--- # here\n{GOOD}...\n---\n",
    "json": JSON,
    "json numbers": JSON.replace("1000000000", "1e9").replace(": 2", ": 2.0"),
    "json objects in a row": f"{BOM}{OTHER_JSON}{BOM}{JSON}\n{OTHER_JSON}",
    "json among yaml": f"{OTHER}---\n{JSON}\n---\n{OTHER_JSON}",
    "yaml numbers": GOOD.replace("1000000000", "1e9").replace(": 2", ": 0b1_0"),
    "flow style": yaml.safe_dump(BODY, default_flow_style=True),
    "list in a list": yaml.safe_dump({"kind": "List", "items": [{"kind": "EPDClusterList", "items": [BODY]}, None]}),
    "anchor": GOOD.replace("prefill:", "prefill: &pool").replace("decode:\n    replicas: 2", "decode: *pool"),
    "merge": GOOD.replace("prefill:", "prefill: &pool").replace("decode:\n    replicas: 2", "decode: {<<: *pool}"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_however_a_file_is_saved_it_renders_the_same(content):
    result = epd("render", content)
    assert (result.exit_code, result.stdout) == (0, epd("render", GOOD).stdout)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("  decode:\n    replicas: 2", "  decode:\n    replica: 2", "11: qwen: spec.decode.replica: unknown field"),
        ("  decode:\n    replicas: 2\n", "", "5: qwen: spec.decode: is required"),
        ("kind: EPDCluster\n", "", "1: qwen: kind: is required; write EPDCluster"),
        ("  kvCache:", "    args:\n    - --seed=1\n    - --port=1\n  kvCache:", "14: qwen: spec.decode.args[1]: the"),
        (
            "  kvCache:",
            "    resources:\n      limits:\n        nvidia.com/gpu: 2\n  kvCache:",
            "14: qwen: spec.decode.resources.limits.nvidia.com/gpu: is 2",
        ),
        ("bufferSize: 1000000000", "transferTimeout: 1h", "12: qwen: spec.kvCache.leaseTimeout: must be longer"),
        ("1000000000", ".inf", "13: qwen: spec.kvCache.bufferSize: must be finite"),
        (
            "  kvCache:",
            "    replicas: 3\n  kvCache:",
            "12: qwen: spec.decode.replicas: duplicate key",
        ),
        (
            "  kvCache:",
            "\tkvCache:",
            "12: not valid YAML or JSON: found character '\\t' that cannot start any token; indent",
        ),
        ("1000000000", "[1", "13: not valid YAML or JSON: expected ',' or ']'"),
        ("1000000000", "\x00", "13: not valid YAML: remove the control character U+0000"),
        ("1000000000", '"\\UFFFFFFFF"', "13: not valid YAML: an escape or a directive is out of range"),
        ("1000000000", '"1\x85"', "13: qwen: spec.kvCache.bufferSize: holds a character that ends a line"),
        ("1000000000", "*size", "13: *size has no anchor"),
        ("1000000000", "&a [*a]", "13: the alias *a is inside its own anchor"),
        ("1000000000", "{{ .Values.size }}", "13: a key must be text"),
        ("1000000000", "{<<: 1}", "13: << takes a mapping"),
        ("1000000000", "!!int big", "13: 'big' does not fit its tag"),
        ("bufferSize", '"\\e[2J\\n"', "13: qwen: spec.kvCache.\\x1b[2J\\n: unknown field"),
        (
            "name: qwen",
            "name: qwen\n  namspace: a",
            "5: qwen: metadata.namspace: unknown field; did you mean namespace?",
        ),
        ("name: qwen", "name: qwen\n  labels: {a: 1.5}", "5: qwen: metadata.labels.a: must be text, not 1.5; put it"),
        ("name: qwen", "name: qwen\n  labels: {a b: c}", "5: qwen: metadata.labels.a b: the key must be at most 63"),
    ],
)
@pytest.mark.parametrize("before", ["", f"{OTHER}---\n".replace("\n", "\r\n")], ids=["alone", "second"])
def test_an_error_has_its_line_and_field(old, new, error, before):
    (found,) = errors(before + GOOD.replace(old, new))
    line, _, rest = error.partition(":")
    assert found.startswith(f"{int(line) + before.count(chr(10))}:{rest}")


@pytest.mark.parametrize("value", ["1\tGi", ">-\t\n      1Gi"])
def test_a_tab_that_cannot_be_read_is_named(value):
    (found,) = errors(GOOD.replace("1000000000", value))
    assert found.startswith("13: ") and "remove the tab" in found


def test_json_errors_have_lines_too():
    listed = json.dumps({"kind": "List", "items": [BODY]}, indent=1).replace('"replicas": 2', '"replicas": 0', 1)
    assert errors(listed) == ["18: qwen: spec.prefill.replicas: must be at least 1"]
    assert errors(JSON.replace('"decode"', '"prefill": {},\n"decode"'))[0].startswith(
        "17: qwen: spec.prefill: duplicate"
    )
    assert errors(JSON.replace('"EPDCluster",', '"EPDCluster"'))[0].startswith(
        "4: not valid YAML or JSON: expected ','"
    )
    assert errors(JSON.replace("\n", "\n// a: b\n", 1))[0].endswith("JSON has no comments, so remove the one on line 2")
    assert errors(f"// Qwen\n{JSON}")[0].endswith("JSON has no comments, so remove the one on line 1")


def test_a_merged_field_is_blamed_where_it_is_written():
    found = errors(SAVED["merge"].replace("replicas: 2", "replicas: 0"))
    assert found == [f"9: qwen: spec.{role}.replicas: must be at least 1" for role in ("prefill", "decode")]


def test_a_broken_document_hides_nothing_in_those_before_it():
    found = errors(f"{OTHER}kind: Secret\n---\n{GOOD}  routr: {{}}\n  decode: {{}}\n---\na: [\n")
    assert [error.partition(":")[0] for error in found] == ["22", "4", "19", "20"]
    assert found[1] == "4: other: kind: duplicate key, first set on line 2; keep one"


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (GOOD.replace("😀", "").encode("latin-1"), "7: holds bytes that are not UTF-8"),
        (OTHER.encode() + f"---\n{GOOD}".encode("utf-16"), "4: holds bytes that are not UTF-8"),
        (OTHER.encode("utf-16-le"), "1: not valid YAML: remove the control character U+0000"),
    ],
    ids=["latin-1", "two encodings", "utf-16 unmarked"],
)
def test_an_encoding_is_never_guessed(content, error):
    (found,) = errors(content)
    assert found.startswith(error)
    assert found.endswith("save the file as UTF-8")


def test_files_joined_without_a_separator_say_so():
    assert errors(GOOD + OTHER)[0].endswith("put --- between documents")


def test_what_comes_along_from_a_web_page_is_named():
    assert errors(f"```yaml\n{GOOD}```\n")[0].endswith("remove the Markdown fence on line 1")
    assert errors(GOOD.replace("kind: ", "kind:\xa0"))[0].endswith("no-break space on line 2")


def test_a_bare_list_is_not_skipped_in_silence():
    assert "kubectl reads no bare list" in errors(f"{GOOD}---\n[{JSON}]")[0]


def test_a_name_is_used_once_in_a_namespace():
    assert "18: qwen: metadata.name: is also the name of the EPDCluster at <stdin>:1" in errors(f"{GOOD}---\n{GOOD}")[0]
    elsewhere = GOOD.replace("name: qwen", "name: qwen\n  namespace: b")
    assert epd("validate", f"{GOOD}---\n{elsewhere}").exit_code == 0


def chain(link, length):
    return "a0: &a0 text\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}\n" for n in range(length))


HUGE = {
    "laughs": (chain("[*, *, *, *, *, *, *, *, *]", 30), "aliases expand to more than 10 MiB"),
    "merges": (chain("{<<: [{a: *}, {b: *}]}", 40), "aliases expand to more than 10 MiB"),
    "long text": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 110}]", "aliases expand to more than 10 MiB"),
    "deep aliases": (chain("[*]", 2000), "nested more than 100 levels"),
    "deep yaml": ("a: " + "[" * 200 + "]" * 200, "nested more than 100 levels"),
    "deep json": ('{"a":' * 100_000, "nested more than 100 levels"),
}


@pytest.mark.parametrize(("content", "words"), HUGE.values(), ids=HUGE)
def test_a_small_file_cannot_grow_huge(content, words):
    (found,) = errors(f"{GOOD}---\n{content}")
    assert words in found


def test_ten_mebibytes_are_read_and_not_a_byte_more():
    content = GOOD.encode().ljust(TEN_MIB, b"#")
    assert epd("validate", content).exit_code == 0

    stream = io.BytesIO(content + b"#" * 1000)
    (error,) = read_source("big", stream).errors
    assert ("larger than 10 MiB" in error.message, stream.tell()) == (True, TEN_MIB + 1)


PIECES = [*"{}[]:,-?|>#'\"\\\n\t %", "&a ", "*a", "<<: ", "---\n", "...\n", "!!binary ", "a: ", "1", BOM, "\x85", "é"]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from([GOOD, JSON, ""]), st.integers(0, 200), st.lists(st.sampled_from(PIECES), max_size=6))
def test_any_damage_is_read_or_reported_within_the_file(text, at, pieces):
    damaged = text[:at] + "".join(pieces) + text[at:]
    source = read_source("", io.BytesIO(damaged.encode()))
    lines = [error.line for error in source.errors] + [document.line for document in source.documents]
    assert all(1 <= line <= len(damaged.splitlines()) for line in lines)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("0123456789.eE_-+:xoyn~<=é\n", max_size=4))
def test_text_that_is_written_reads_back_as_text(text):
    (document,) = read_source("", io.BytesIO(dump_documents([{text: text}]).encode())).documents
    assert document.body == {text: text}
