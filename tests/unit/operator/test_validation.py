import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_operator.render import render
from epd_operator.validation.validate import validate

SECRET = {"name": "a", "key": "b"}


@pytest.mark.parametrize(
    ("spec", "path", "words"),
    [
        ({"decode": {"replica": 2}}, "decode.replica", "did you mean replicas?"),
        ({"kv_cache": {}}, "kv_cache", "did you mean kvCache?"),
        ({"decode": {"env": [{"name": "A", "valu": ""}]}}, "decode.env[0].valu", "did you mean value?"),
        ({"decode": {"replicas": True}}, "decode.replicas", "whole number"),
        ({"decode": {"replicas": 0}}, "decode.replicas", "at least 1"),
        ({"router": {"fallback": {"encode": "true"}}}, "router.fallback.encode", "true or false"),
        ({"decode": None}, "decode", "is required"),
        ({"encoder": None}, "encoder", "write {}"),
        ({"model": {"name": "--help"}}, "model.name", "no leading dash"),
        ({"model": {"name": "m", "volume": {}}}, "model.volume", "exactly one of claimName, hostPath"),
        ({"model": {"name": "m", "volume": {"hostPath": "/a/../b"}}}, "model.volume.hostPath", "absolute path"),
        ({"engine": {"accelerator": "tpu"}}, "engine.accelerator", "'nvidia', 'amd'"),
        ({"engine": {"accelerator": "NVIDIA"}}, "engine.accelerator", "did you mean nvidia?"),
        ({"encoderCache": {"connector": "moon-cak"}}, "encoderCache.connector", "did you mean mooncake?"),
        ({"model": {"name": "/m", "max_model_len": 1}}, "model.max_model_len", "did you mean maxModelLen?"),
        ({"decode": {"tensor": 2}}, "decode.tensor", "did you mean spec.decode.parallelism.tensor?"),
        ({"decode": {"image": "a"}}, "decode.image", "did you mean spec.engine.image?"),
        ({"decode": {"parallelism": {"tensorParallelSize": 2}}}, "decode.parallelism.tensorParallelSize", "tensor?"),
        ({"engine": {"dtype": "auto"}}, "engine.dtype", "did you mean spec.model.dtype?"),
        ({"decode": {"zzz": 1}}, "decode.zzz", "the fields here are replicas, "),
        ({"decode": {"replicas": 1.5}}, "decode.replicas", "whole number, not 1.5"),
        ({"decode": {"replicas": "1"}}, "decode.replicas", "without quotes"),
        ({"router": {"fallback": {"encode": 1}}}, "router.fallback.encode", "true or false, not 1"),
        ({"router": {"media": {"allowedHosts": ["http://a"]}}}, "router.media.allowedHosts[0]", "no scheme"),
        ({"router": {"media": {"allowedHosts": ["a:65536"]}}}, "router.media.allowedHosts[0]", "host:port"),
        ({"kvCache": {"leaseTimeout": "1m"}}, "kvCache.leaseTimeout", "longer than the transfer timeout (60s)"),
        ({"prefill": {}, "kvCache": {"leaseTimeout": "1m"}}, "kvCache.leaseTimeout", "longer than the transfer"),
        ({"encoderCache": {"bufferSize": "1Ki"}}, "encoderCache.bufferSize", "at least 1048576"),
        ({"encoder": {}, "encoderCache": {"port": 7999}}, "encoderCache.port", "port 8000"),
        ({"prefill": {"parallelism": {"data": 2}}, "kvCache": {"port": 29548}}, "kvCache.port", "dp-rpc"),
        ({"prefill": {"parallelism": {"tensor": 2}}, "kvCache": {"port": 65533}}, "kvCache.port", "65532 or less"),
        ({"encoder": {"parallelism": {"data": 2}}}, "encoder.parallelism.data", "add replicas"),
        ({"encoder": {"parallelism": {"pipeline": 2}}}, "encoder.parallelism.pipeline", "add replicas"),
        ({"prefill": {}, "decode": {"parallelism": {"pipeline": 2}}}, "decode.parallelism.pipeline", "must be 1"),
        (
            {"prefill": {"parallelism": {"tensor": 2}}, "decode": {"parallelism": {"tensor": 3}}},
            "decode.parallelism.tensor",
            "a multiple of the other",
        ),
        ({"decode": {"resources": {"limits": {"gpu": 1}}}}, "decode.resources.limits.gpu", "unknown resource"),
        (
            {"decode": {"resources": {"limits": {"nvidia.com/gpu": 2}}}},
            "decode.resources.limits.nvidia.com/gpu",
            "parallelism uses 1",
        ),
        (
            {"router": {"resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "1G"}}}},
            "router.resources.requests.memory",
            "above the limit",
        ),
        ({"prefill": {}, "engine": {"args": ["--video-pruning-rate=0.5"]}}, "engine.args[0]", "wrong positions"),
        ({"engine": {"args": ["serve"]}}, "engine.args[0]", "must be a flag"),
        ({"engine": {"args": ["--max-num-seqs 4"]}}, "engine.args[0]", "--flag=value"),
        ({"prefill": {"args": ["--kv-cache-dtype=fp8"]}}, "prefill.args[0]", "spec.engine.args"),
        ({"engine": {"env": [{"name": "HF_TOKEN", "value": "x"}]}}, "engine.env[0].name", "tokenSecretRef"),
        ({"router": {"env": [{"name": "EPD_LISTEN"}]}}, "router.env[0].name", "port 8000"),
        ({"decode": {"env": [{"name": "A"}, {"name": "A"}]}}, "decode.env[1].name", "twice"),
        (
            {"decode": {"env": [{"name": "A", "value": "", "valueFrom": {"secretKeyRef": SECRET}}]}},
            "decode.env[0]",
            "keep one",
        ),
    ],
)
def test_a_mistake_is_reported_with_its_field_and_its_fix(errors, spec, path, words):
    ((found, message),) = errors(**spec).items()
    assert found == f"spec.{path}"
    assert words in message


@pytest.mark.parametrize(
    "spelling", ["--tensor-parallel-size", "--tensor_parallel_size=2", "--tensor-par", "-tp", "-tp=2"]
)
def test_an_owned_flag_is_refused_however_it_is_spelt(errors, spelling):
    assert errors(decode={"args": ["--enforce-eager", spelling]}) == {
        "spec.decode.args[1]": "the operator owns --tensor-parallel-size: use spec.decode.parallelism.tensor"
    }


def test_a_dotted_key_cannot_reach_into_a_connectors_settings(errors):
    assert "spec.kvCache" in errors(engine={"args": ["--kv-transfer-config.kv_role", "kv_both"]})["spec.engine.args[0]"]


def test_flags_that_only_resemble_owned_ones_pass(errors):
    assert not errors(
        engine={"args": ["--model-impl=vllm", "--tokenizer=t", "--max-logprobs", "-1", "--config-format=hf"]}
    )


def test_a_cache_flag_may_be_repeated_in_every_pool(errors):
    assert not errors(prefill={"args": ["--block-size=32"]}, decode={"args": ["--block_size", "32"]})


def test_all_errors_of_shape_come_first_and_then_all_broken_rules(errors):
    encoder, decode = {"parallelism": {"data": 2}}, {"args": ["--port=1"]}
    found = errors(encoder=encoder | {"replicas": "2"}, decode=decode | {"env": [{"nme": "A"}]}, kvCach={})
    assert found.keys() == {"spec.encoder.replicas", "spec.decode.env[0].nme", "spec.kvCach"}
    assert errors(encoder=encoder, decode=decode).keys() == {"spec.encoder.parallelism.data", "spec.decode.args[0]"}


GPUS = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
SHARING = {"crossEncoderCache": {"enabled": True}, "mooncake": {"storeConfigMapName": "store"}}
MOUNT = {"containers": [{"name": "vllm", "volumeMounts": [{"name": "a", "mountPath": "/a"}]}]}


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"kvCache": {"transferTimeout": "5 sec", "leaseTimeout": "10s"}}, "kvCache.transferTimeout"),
        ({"kvCache": {"transferTimout": "5s", "leaseTimeout": "10s"}}, "kvCache.transferTimout"),
        ({"decode": {"parallelism": {"tensor": "2"}, **GPUS}}, "decode.parallelism.tensor"),
        ({"decode": {"tensor": 2, **GPUS}}, "decode.tensor"),
        ({"encodr": {}, "encoderCache": {"connector": "mooncake", **SHARING}}, "encodr"),
        ({"encoder": None, "encoderCache": {"connector": "mooncake", **SHARING}}, "encoder"),
        ({"encoder": {}, "encoderCache": {"connector": "moon", **SHARING}}, "encoderCache.connector"),
        ({"engine": {"accelerator": "ascend", "image": "a b"}}, "engine.image"),
        ({"prefill": {"args": ["--block-size=32"]}, "decode": {"args": ["--block-size", 32]}}, "decode.args[1]"),
        ({"decode": {"podTemplate": {"spec": {"volumes": {}, **MOUNT}}}}, "decode.podTemplate.spec.volumes"),
        ({"model": "qwen", "decode": GPUS}, "model"),
        ({"decode": None, "encoder": {"parallelism": {"data": 2}}}, "decode"),
        ({"decode": {"env": [1, {"name": "HF_TOKEN"}]}}, "decode.env[0]"),
        ({"decode": {"args": ["--seed", 1, "--port=1"]}}, "decode.args[1]"),
        ({"encoder": {"parallelism": {"tensor": 0}}, "decode": GPUS}, "encoder.parallelism.tensor"),
    ],
)
def test_a_field_that_cannot_be_read_brings_no_false_errors(errors, spec, path):
    assert errors(**spec).keys() == {f"spec.{path}"}


def test_warnings_come_with_the_errors(resource):
    checked = validate(resource(model={"name": "org/model:Q8_0"}, decode={"args": ["--port=1"]}))
    assert [error.path for error in checked.errors] == ["spec.decode.args[0]"]
    assert [warning.path for warning in checked.warnings] == ["spec.model.revision"]


@pytest.mark.parametrize(
    "decode",
    [
        {"resources": {"limits": {"x" * 2000: 1}}},
        {"resources": {"limits": {"x" * 2000 + "/a": 1}}},
        {"podTemplate": {"metadata": {"labels": {"x." * 1000 + "io/a": "b"}}}},
    ],
)
def test_a_name_too_long_to_render_is_an_error(errors, decode):
    (path,) = errors(decode=decode)
    assert len(path) > 2000


def test_mistakes_without_end_are_counted_and_not_explained(errors):
    assert "has 5000 mistakes" in errors(decode={f"key{number}": 1 for number in range(5000)})["spec"]
    assert "over 100000 values" in errors(decode={"args": [[1] * 1000] * 1000})["spec"]


@pytest.mark.parametrize(
    ("spec", "paths"),
    [
        ({}, []),
        ({"model": {"name": "org/model", "revision": "a" * 40}}, []),
        ({"model": {"name": "org/model", "revision": "main"}}, []),
        ({"kvCache": {"port": 6000}}, ["spec.kvCache"]),
        ({"prefill": {}, "kvCache": {"port": 600}}, ["spec.kvCache.port"]),
        (
            {"encoder": {"args": ["--mm-processor-cache-type", "shm", "--mm-processor-cache-gb=0.5"]}},
            ["spec.encoder.args[0]"],
        ),
    ],
)
def test_what_is_only_risky_is_a_warning(resource, spec, paths):
    checked = validate(resource(**spec))
    assert checked.cluster
    assert [warning.path for warning in checked.warnings] == paths


def test_a_resource_read_back_from_the_api_server_is_still_valid(resource):
    stored = resource(router=None, encoder=None) | {
        "metadata": {"name": "qwen", "uid": "1", "generation": 2},
        "status": {"pods": ""},
    }
    assert list(validate(stored).cluster.spec.pools) == ["encoder", "decode"]


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JUNK = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(SCALARS, SCALARS, max_size=2)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(data=st.data(), junk=JUNK)
def test_any_value_anywhere_is_either_explained_or_rendered(resource, data, junk):
    pool = {"replicas": 1, "args": ["--seed", "1"], "env": [{"name": "A", "valueFrom": {"secretKeyRef": dict(SECRET)}}]}
    document = resource(
        encoder=copy.deepcopy(pool),
        prefill={"parallelism": {"tensor": 2}, "resources": {"limits": {"cpu": 1}}},
        kvCache={"port": 6000, "bufferSize": "1Gi", "leaseTimeout": "5m"},
    )
    spots = list(places(document))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    node[key] = junk

    checked = validate(document)
    assert render(checked.cluster, "runtime:1") if checked.cluster else all(error.path for error in checked.errors)
    assert bool(checked.cluster) != bool(checked.errors)
