"""The `epd` command, and the operator's own flags."""

import json
import re
import runpy
import sys
import tomllib
from enum import EnumType

import pytest
import typer

from compatibility.pins import STORED, assert_pinned
from rig.paths import CHECKOUT

HEAD = "apiVersion: epd.dev/v1alpha1\nkind: EPDCluster\nmetadata: {name: qwen}\n"
GOOD = HEAD + "spec: {model: {name: org/qwen}, encoder: {}, decode: {}}"
BAD = HEAD + "spec: {model: {name: org/qwen}, decode: {replica: 1}}"


def parameters(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield " ".join(["epd", name, *(each.metavar for each in arguments)])
    for option in (each for each in command.params if each not in arguments):
        words = [
            f"{word}={value}" for word in ("min", "max", "default") if (value := getattr(option, word)) is not None
        ]
        choices = kind if isinstance(kind := option.type_descriptor.annotation, EnumType) else ()
        for spelling in option.opts:
            yield " ".join(["epd", name, spelling, *["required"] * option.required, *words])
            yield from (f"epd {name} {spelling} can be {choice}" for choice in choices)


def test_the_commands_have_their_arguments_and_flags(app):
    scripts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    root = typer.main.get_command(app)
    facts = [*(f"script {name}" for name in scripts), *(f"epd {flag}" for each in root.params for flag in each.opts)]
    assert_pinned("commands", [*facts, *(fact for each in root.commands.items() for fact in parameters(*each))])


def test_the_operator_has_its_flags(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["controller", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module("epd_operator.controller", run_name="__main__")
    flags = re.findall(r"(?<= )(\[?)(--[a-z-]+)", " ".join(capsys.readouterr().out.partition("\n\n")[0].split()))
    assert_pinned("operator", [flag if optional else f"{flag} required" for optional, flag in flags])


@pytest.mark.parametrize("command", ["validate", "render", "ports", "run"])
def test_a_bad_resource_is_status_1_with_its_field_and_a_bad_call_is_2(epd, command, tmp_path):
    refused = epd(command, "-", stdin=BAD)
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert re.search(r"(?m)^error: .*:4: qwen: spec\.decode\.replica: ", refused.stderr)
    assert [epd(command, *args).exit_code for args in ([], [tmp_path / "absent"], ["-", "--absent"])] == [2, 2, 2]


def test_a_warning_leaves_the_status_at_0(epd):
    result = epd("validate", "-", STORED / "resources/smallest.yaml", stdin=GOOD.replace("org/qwen", "org/qwen:Q8_0"))
    assert result.exit_code == 0
    assert re.search(r"(?m)^warning: .*:4: qwen: spec\.model\.revision: ", result.stderr)


def test_ports_are_listed_as_json(epd):
    assert json.loads(epd("ports", "-", "-o", "json", stdin=GOOD).stdout) == [
        {"pool": "encoder", "name": "http", "port": 8000, "dpRank": None, "tpRank": None},
        {"pool": "encoder", "name": "ec-ctl-0-0", "port": 14579, "dpRank": 0, "tpRank": 0},
        {"pool": "encoder", "name": "ec-data-0-0", "port": 14580, "dpRank": 0, "tpRank": 0},
        {"pool": "decode", "name": "http", "port": 8000, "dpRank": None, "tpRank": None},
    ]
