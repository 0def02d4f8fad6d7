"""The benchmark is not run in CI, so this keeps its comparison fair."""

import json
import os
from collections import Counter

import pytest
from benchmarks.stacks import commands, workloads
from benchmarks.stacks.servers import Servers

from rig.engine import engine_environment
from rig.paths import CHECKOUT


@pytest.mark.parametrize(
    ("role", "connectors"),
    [
        ("encoder", ["ECExampleConnector", None]),
        ("prefill", ["ECExampleConnector", "NixlConnector"]),
        ("decode", [None, "NixlConnector"]),
    ],
)
def test_vllms_own_stack_has_the_resources_flags_and_nothing_of_ours(tmp_path, monkeypatch, role, connectors):
    monkeypatch.setattr(os, "environ", engine_environment())
    cluster = Servers(str(CHECKOUT / "examples/smolvlm-cpu.yaml"), [], tmp_path).cluster
    (stock,) = (one for one in commands.stock_engines(cluster, [], tmp_path, 28000) if one.role == role)
    argv = commands.with_vllms_connectors(stock, tmp_path, "cpu").argv
    assert set(cluster.spec.engine.args) < set(argv)
    assert "epd_connector" not in " ".join(argv)
    flags = dict(word.split("=", 1) for word in argv if "=" in word)
    named = [json.loads(flags.get(f"--{kind}-transfer-config", "{}")).get(f"{kind}_connector") for kind in ("ec", "kv")]
    assert named == connectors


@pytest.mark.parametrize(
    ("workload", "images", "new"),
    [(workloads.TEXT, 0, 0), (workloads.ONE_NEW, 10, 10), (workloads.FOUR_NEW, 40, 40), (workloads.REPEATED, 10, 2)],
)
def test_each_workload_has_its_share_of_new_images_and_no_prompt_begins_like_another(workload, images, new):
    questions = workload.sample(10, "seed")
    urls = Counter(part["image_url"]["url"] for question in questions for part in question[1:])
    assert (urls.total(), len(urls)) == (images, new)
    assert len({question[0]["text"][:6] for question in questions}) == 10
    assert questions == workload.sample(10, "seed") != workload.sample(10, "another")
