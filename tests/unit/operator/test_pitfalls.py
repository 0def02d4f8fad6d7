"""Resources whose pods would not start, or would not do their part."""

import pytest

from epd_operator.render.pool import fingerprint
from epd_operator.validation.validate import validate

NIXL = {"connector": "nixl"}
MOONCAKE = {"connector": "mooncake", "mooncake": {"protocol": "tcp"}}
TWO, FOUR = {"parallelism": {"tensor": 2}}, {"parallelism": {"tensor": 4}}
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
TYPO = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodename"}}}


def args(*items):
    return {"args": list(items)}


def env(**variables):
    return {"env": [{"name": name, "value": value} for name, value in variables.items()]}


def engine_container(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "vllm", **fields}]}}}


def draft(revision):
    return args("--speculative-config.model=org/draft", f"--speculative-config.revision={revision}")


@pytest.mark.parametrize(
    ("spec", "path", "words"),
    [
        ({"model": {"name": "https://huggingface.co/org/m/tree/main"}}, "model.name", "such as org/m"),
        ({"decode": {"tolerations": []}}, "decode.tolerations", "spec.decode.podTemplate.spec.tolerations?"),
        ({"encoder": {}, "engine": args("--enable-tower-connector-lora")}, "engine.args[0]", "load no adapters"),
        ({"model": {"name": "models/org/m"}}, "model.name", "starts with /"),
        ({"router": {"limits": {"maxBodySize": "1Gi"}}}, "router.limits.maxTotalSize", "at least maxBodySize"),
        ({"engine": {"image": "vllm/vllm-openai-rocm:v0.35.0"}}, "engine.image", "built for amd"),
        ({"prefill": {}, "decode": args(*TOOLS)}, "decode.args[1]", "move it to spec.engine.args"),
        ({"prefill": draft("a"), "decode": draft("b")}, "decode.args[1]", "same draft model"),
        ({"prefill": FOUR, "decode": FOUR | args("-dcp=2"), "kvCache": NIXL}, "decode.args[0]", "NIXL needs 1"),
        ({"decode": TWO | args("--mm-tensor-ipc=torch_shm")}, "decode.args[0]", "one rank"),
        ({"decode": TWO | args("--enable-eplb")}, "decode.args[0]", "--enable-expert-parallel"),
        ({"decode": TWO | env(CUDA_VISIBLE_DEVICES="0")}, "decode.env[0].value", "2 devices"),
        ({"decode": env(VLLM_KV_CACHE_LAYOUT="HDN")}, "decode.env[0].value", "one of LBNHC"),
        ({"decode": {"env": [TYPO]}}, "decode.env[0].valueFrom.fieldRef.fieldPath", "spec.nodeName"),
        (
            {"decode": engine_container(env=[TYPO])},
            "decode.podTemplate.spec.containers[0].env[0].valueFrom",
            "spec.nodeName",
        ),
        (
            {"encoder": {}, "prefill": {}, "decode": args("--language-model-only"), "encoderCache": MOONCAKE},
            "decode.args[0]",
            "every request that has media",
        ),
        (
            {
                "model": {"name": "org/m", "maxModelLen": 8192},
                "decode": args("--max-num-batched-tokens=2048", "--no-enable-chunked-prefill"),
            },
            "decode.args[0]",
            "without chunked prefill",
        ),
    ],
)
def test_a_certain_failure_is_refused(errors, spec, path, words):
    assert words in errors(**spec)[f"spec.{path}"]


@pytest.mark.parametrize(
    ("spec", "path", "words"),
    [
        ({"model": {"name": "/data/m", "volume": {"claimName": "m"}}}, "model.name", "none of the pods' volumes"),
        ({"model": {"name": "./m"}}, "model.name", "none of the pods' volumes"),
        ({"slo": {"ttft": 500}}, "slo.ttft", "write ms"),
        ({"slo": {"ttft": "1s", "tpot": "50m"}}, "slo.tpot", "write ms"),
        ({"router": {"limits": {"stallTimeout": "10m"}}}, "router.limits.stallTimeout", "has no effect"),
        ({"router": {"resources": {"limits": {"memory": "512Mi"}}}}, "router.resources.limits.memory", "maxTotalSize"),
        ({"engine": env(HF_HUB_OFFLINE="1")}, "engine.env[0].value", "no volume can hold the model"),
        ({"engine": env(HF_HOME="/root/.cache")}, "engine.env[0].value", "read-only root"),
        ({"engine": args("--download-dir=/weights")}, "engine.args[0]", "read-only root"),
        ({"engine": env(VLLM_LOGING_LEVEL="INFO")}, "engine.env[0].name", "did you mean VLLM_LOGGING_LEVEL?"),
        ({"engine": {"image": "vllm/vllm-openai:latest"}}, "engine.image", "can move"),
        ({"engine": {"image": "mirror.example/vllm/vllm-openai:v0.30.0"}}, "engine.image", "holds vLLM 0.30.0"),
        ({"engine": args("--tool-call-parser=mine", "--tool-parser-plugin=/p.py")}, "engine.args[0]", "'mine'"),
        ({"encoder": args("--mm-processor-device=cuda")}, "encoder.args[0]", "video.backend"),
        ({"encoder": args("--mm-tensor-ipc=torch_shm")}, "encoder.args[0]", "video.backend"),
        ({"prefill": {}, "decode": args("--language-model-only")}, "decode.args[0]", "refuse media"),
        ({"encoder": {}, "decode": args('--limit-mm-per-prompt={"video":0}')}, "decode.args[0]", "refuse video"),
        ({"prefill": TWO, "decode": TWO | args("-dcp=2"), "kvCache": NIXL}, "decode.args[0]", "MLA"),
        (
            {"prefill": TWO, "engine": env(VLLM_KV_CACHE_LAYOUT="NHD"), "kvCache": NIXL},
            "engine.env[0].value",
            "unequal",
        ),
        ({"prefill": TWO, "engine": args("--kv-cache-dtype=nvfp4"), "kvCache": NIXL}, "engine.args[0]", "unequal"),
        (
            {"decode": engine_container(readinessProbe={"httpGet": {"path": "/health", "port": 8080}})},
            "decode.podTemplate.spec.containers[0].readinessProbe.httpGet.port",
            "listens on 8000",
        ),
        (
            {
                "engine": engine_container(resources={"limits": {"nvidia.com/mig-1g.10gb": 1}}),
                "encoder": {},
                "encoderCache": {"connector": "mooncake"},
            },
            "encoderCache.mooncake.protocol",
            "no RDMA device",
        ),
    ],
)
def test_a_likely_failure_gets_a_warning(resource, spec, path, words):
    checked = validate(resource(**spec))
    assert not checked.errors
    (warning,) = checked.warnings
    assert (warning.path, words in warning.message) == (f"spec.{path}", True)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"name": "/models/m", "volume": {"claimName": "m"}}, "engine": env(HF_HOME="/models/hub")},
        {"model": {"name": "/opt/m"}, "engine": {"image": "registry.example/baked:1", **env(VLLM_MINE="1")}},
        {"prefill": {}, "engine": args("--language-model-only")},
        {"prefill": {}, "engine": args(*TOOLS)},
        {"encoder": args("--mm-processor-device=cuda"), "engine": args("--media-io-kwargs.video.backend=opencv")},
    ],
)
def test_the_remedy_passes_without_a_word(resource, spec):
    checked = validate(resource(**spec))
    assert (checked.errors, checked.warnings) == ([], [])


def test_pods_with_another_draft_model_are_kept_apart(resource):
    one, other = (validate(resource(prefill={}, engine=draft(revision))).cluster for revision in "ab")
    assert fingerprint(one) != fingerprint(other)


def test_mooncake_is_held_to_the_protocol(children):
    labels = set()
    for protocol, variable in ("tcp", "MC_FORCE_TCP"), ("rdma", "MC_FORCE_HCA"):
        objects = children(encoder={}, encoderCache={"connector": "mooncake", "mooncake": {"protocol": protocol}})
        for role in "encoder", "decode":
            pod = objects[f"Deployment/qwen-{role}"]["spec"]["template"]
            names = [each["name"] for each in pod["spec"]["containers"][0]["env"]]
            assert [name for name in names if name.startswith("MC_")] == [variable]
            labels.add(pod["metadata"]["labels"]["epd.dev/fingerprint"])
    assert len(labels) == 2
