import base64
import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from epd_operator import local
from epd_operator.cli import app
from rig.paths import CHECKOUT

EXAMPLES = sorted((CHECKOUT / "examples").glob("*.yaml"))
CONFIG_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}}


def epd(*args, stdin=None):
    return CliRunner().invoke(app, list(map(str, args)), input=stdin)


def test_every_example_is_valid_and_the_smallest_is_ten_lines():
    result = epd("validate", *EXAMPLES)
    assert (result.exit_code, result.stdout.count(": valid\n")) == (0, len(EXAMPLES))
    assert len((CHECKOUT / "examples/e-p-d.yaml").read_text().splitlines()) <= 10


def test_errors_in_every_file_go_to_standard_error_with_their_fields(resource, tmp_path):
    (tmp_path / "broken.yaml").write_text("a: 1\nb: [")
    stdin = yaml.safe_dump_all([CONFIG_MAP, resource(decode={"replica": 1}), None, resource()])
    result = epd("validate", tmp_path / "broken.yaml", "-", stdin=stdin)

    assert (result.exit_code, result.stdout) == (1, "<stdin>: qwen: valid\n")
    assert "broken.yaml:2: not valid YAML" in result.stderr
    assert "error: <stdin>: qwen: spec.decode.replica: unknown field; did you mean replicas?" in result.stderr


def test_a_json_list_with_a_byte_order_mark_is_read(resource):
    content = json.dumps({"apiVersion": "v1", "kind": "List", "items": [CONFIG_MAP, resource()]})
    assert epd("validate", "-", stdin=content.encode("utf-8-sig")).stdout == "<stdin>: qwen: valid\n"


def test_a_misspelt_kind_is_not_skipped_as_someone_elses(resource):
    result = epd("validate", "-", stdin=yaml.safe_dump_all([resource(), resource() | {"kind": "EpdCluster"}]))
    assert result.exit_code == 1
    assert "kind: must be 'EPDCluster'" in result.stderr


@pytest.mark.parametrize("command", ["validate", "render", "run"])
@pytest.mark.parametrize("content", [b"", b"\xff\xfe\xfd", b"- 1", b"kind: EPDCluster", b"a: 2020-13-45"])
def test_a_file_without_a_good_resource_exits_with_1(command, content):
    result = epd(command, "-", stdin=content)
    assert (result.exit_code, result.stdout, result.stderr[:7]) == (1, "", "error: ")


@pytest.mark.parametrize("args", [["validate"], ["render", "no-such.yaml"], ["run", EXAMPLES[0], "--port=0"], ["x"]])
def test_a_bad_call_exits_with_2(args):
    assert epd(*args).exit_code == 2


def test_render_gives_the_same_bytes_in_every_process_and_no_secret():
    def rendered(seed):
        command = [sys.executable, "-c", "from epd_operator.cli import main; main()", "render", EXAMPLES[0]]
        return subprocess.run(command, env={"PYTHONHASHSEED": seed}, capture_output=True, text=True, check=True)

    first = rendered("1")
    assert first.stdout == rendered("2").stdout
    kinds = {child["kind"] for child in yaml.safe_load_all(first.stdout)}
    assert kinds == {"Deployment", "Service", "ServiceAccount", "Role", "RoleBinding"}
    assert "kubectl create secret generic qwen-cache-key" in first.stderr


def test_run_hands_over_a_fresh_key_and_the_files_own_objects(resource, monkeypatch):
    calls = []
    monkeypatch.setattr(local, "run", lambda objects, port: calls.append((objects, port)) or 7)
    stdin = yaml.safe_dump_all([CONFIG_MAP, resource(), {"kind": "Ingress"}])

    assert [epd("run", "-", "--port=9000", stdin=stdin).exit_code for _ in range(2)] == [7, 7]
    keys = {base64.b64decode(each["data"]["key"]) for objects, _ in calls for each in objects if "data" in each}
    assert [len(key) for key in keys] == [64, 64]
    objects, port = calls[0]
    assert (port, objects[-1]) == (9000, CONFIG_MAP)


def test_run_serves_one_resource(resource):
    result = epd("run", "-", stdin=yaml.safe_dump_all([resource(), resource()]))
    assert result.exit_code == 1
    assert "holds 2 EPDClusters" in result.stderr
