"""Accelerators, and the memory that a pod must have."""

import pytest

from epd_operator.validation.validate import validate

ASCEND = {"accelerator": "ascend", "image": "mine:1"}
TWO = {"parallelism": {"tensor": 2}}
IN_TEMPLATE = "podTemplate.spec.containers[0].resources"


def pod(objects, role="decode"):
    return objects[f"Deployment/qwen-{role}"]["spec"]["template"]["spec"]


def limits(**amounts):
    return {"resources": {"limits": amounts}}


def templated(container, **fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "vllm", **container}], **fields}}}


@pytest.mark.parametrize(
    ("engine", "image", "devices"),
    [
        ({}, "vllm/vllm-openai:v0.35.0", {"nvidia.com/gpu": "2"}),
        ({"accelerator": "amd"}, "vllm/vllm-openai-rocm:v0.35.0", {"amd.com/gpu": "2"}),
        (ASCEND, "mine:1", {"huawei.com/Ascend910": "2"}),
        ({"accelerator": "cpu"}, "vllm/vllm-openai-cpu:v0.35.0", None),
    ],
)
def test_each_accelerator_has_its_image_and_a_device_for_each_rank(children, engine, image, devices):
    (container,) = pod(children(engine=engine, decode=TWO))["containers"]
    assert (container["image"], container.get("resources", {}).get("limits")) == (image, devices)


def test_an_ascend_engine_gets_the_driver_its_group_and_canns_modules(children):
    spec = pod(children(engine=ASCEND))
    (container,) = spec["containers"]
    host_paths = {each["name"]: each["hostPath"]["path"] for each in spec["volumes"] if "hostPath" in each}
    mounted = {each["name"]: each["mountPath"] for each in container["volumeMounts"] if each.get("readOnly")}
    (python_path,) = (each["value"].split(":") for each in container["env"] if each["name"] == "PYTHONPATH")

    assert "/usr/local/Ascend/driver/lib64" in host_paths.values()
    assert host_paths.items() <= mounted.items()
    assert spec["securityContext"]["supplementalGroups"] == [1000]
    assert python_path[:2] == ["/epd/connector", "/usr/local/Ascend/ascend-toolkit/latest/python/site-packages"]


@pytest.mark.parametrize(
    ("engine", "decode", "expected"),
    [
        ({}, limits(**{"nvidia.com/mig-1g.10gb": 1}), {"nvidia.com/mig-1g.10gb": "1"}),
        ({}, {"resources": {"requests": {"nvidia.com/gpu.shared": 1}}}, {"nvidia.com/gpu.shared": "1"}),
        ({}, limits(**{"nvidia.com/hostdev": 4}), {"nvidia.com/hostdev": "4", "nvidia.com/gpu": "1"}),
        (ASCEND | templated(limits(**{"huawei.com/Ascend310P": "1"})), {}, {"huawei.com/Ascend310P": "1"}),
        (
            templated(
                {"resources": {"limits": {"nvidia.com/gpu": "0"}, "claims": [{"name": "gpus"}]}},
                resourceClaims=[{"name": "gpus", "resourceClaimTemplateName": "gpus"}],
            ),
            {},
            {"nvidia.com/gpu": "0"},
        ),
    ],
)
def test_another_name_for_the_device_takes_the_usual_ones_place(children, engine, decode, expected):
    assert pod(children(engine=engine, decode=decode))["containers"][0]["resources"]["limits"] == expected


@pytest.mark.parametrize(
    ("spec", "path", "words"),
    [
        ({"engine": {"accelerator": "ascend"}}, "engine.image", "no published image"),
        ({"decode": limits(**{"amd.com/gpu": 1})}, "decode.resources.limits.amd.com/gpu", "set that to amd"),
        (
            {"engine": {"accelerator": "cpu"}, "decode": limits(**{"nvidia.com/gpu": 1})},
            "decode.resources.limits.nvidia.com/gpu",
            "set that to nvidia",
        ),
        ({"decode": limits(**{"nvidia.com/gpu": 0})}, "decode.resources.limits.nvidia.com/gpu", "uses 1"),
        (
            {"engine": templated(limits(**{"nvidia.com/gpu": 1})), "prefill": {}, "decode": TWO},
            f"engine.{IN_TEMPLATE}.limits.nvidia.com/gpu",
            "spec.decode.parallelism uses 2",
        ),
        (
            {"decode": templated(limits(**{"nvidia.com/gpu": None}))},
            f"decode.{IN_TEMPLATE}.limits.nvidia.com/gpu",
            "uses 1",
        ),
        (
            {"decode": limits(**{"nvidia.com/gpu": 1, "nvidia.com/mig-1g.10gb": 1})},
            "decode.resources.limits.nvidia.com/mig-1g.10gb",
            "one kind",
        ),
        ({"decode": limits(**{"rdma/hca": "500m"})}, "decode.resources.limits.rdma/hca", "whole number"),
        (
            {"decode": {"resources": {"requests": {"rdma/hca": 1}}} | templated(limits(**{"rdma/hca": 2}))},
            "decode.resources.requests.rdma/hca",
            "must equal its limit",
        ),
        ({"router": limits(memory="512m")}, "router.resources.limits.memory", "did you mean 512Mi?"),
    ],
)
def test_a_wrong_resource_is_refused_with_its_field_and_its_fix(errors, spec, path, words):
    ((found, message),) = errors(**spec).items()
    assert found == f"spec.{path}"
    assert words in message


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"engine": {"accelerator": "amd"}}, "engine.accelerator"),
        ({"engine": {"accelerator": "cpu"}, "prefill": {}, "kvCache": {"connector": "nixl"}}, "kvCache.connector"),
        ({"decode": limits(**{"nvidia.com/gpus": 1})}, "decode.resources.limits.nvidia.com/gpus"),
        ({"decode": limits(cpu=8), "engine": templated(limits(cpu=2))}, "decode.resources.limits.cpu"),
    ],
)
def test_a_doubtful_choice_gets_a_warning(resource, spec, path):
    checked = validate(resource(**spec))
    assert checked.cluster
    assert f"spec.{path}" in [warning.path for warning in checked.warnings]


def test_the_error_spells_out_what_takes_the_memory(errors):
    def found(limit):
        return errors(encoder={}, encoderCache={"bufferSize": "3Gi"}, decode=TWO | limits(memory=limit))

    terms = "6Gi for spec.encoderCache.bufferSize + 320Mi for the encoder connector's own use + 2Gi for /dev/shm"
    assert f"{terms} = 8512Mi" in found("8512Mi").popitem()[1]
    assert not found("8513Mi")


KV_SPACE = [{"name": "VLLM_CPU_KVCACHE_SPACE", "value": "4"}]
SHM = [{"name": "shm", "emptyDir": {"sizeLimit": "16Gi"}}]
OWN_SHM = templated(
    {"volumeMounts": [{"name": "mine", "mountPath": "/dev/shm"}]},
    volumes=[{"name": "mine", "emptyDir": {"medium": "Memory", "sizeLimit": "20Gi"}}],
)


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        (templated({}, volumes=SHM), "hold 16Gi for /dev/shm = 16Gi"),
        (OWN_SHM, "hold 20Gi for /dev/shm = 20Gi"),
        ({"args": ["--cpu_offload_gb", "4"]}, "8Gi for --cpu-offload-gb"),
        ({"accelerator": "cpu", "args": ["--kv-cache-memory-bytes=4G"]}, "8Gi for --kv-cache-memory-bytes"),
        ({"accelerator": "cpu", "env": KV_SPACE}, "8Gi for VLLM_CPU_KVCACHE_SPACE"),
        ({"accelerator": "cpu"} | templated({"env": KV_SPACE}), "8Gi for VLLM_CPU_KVCACHE_SPACE"),
    ],
)
def test_resized_shared_memory_and_offload_count_too(errors, engine, words):
    assert words in errors(engine=engine, decode=TWO | limits(memory="8Gi"))["spec.decode.resources.limits.memory"]


def test_a_limit_in_a_template_is_held_to_the_same_sum(errors):
    assert errors(decode=templated(limits(memory="1Gi"), **limits(memory="1Gi"))).keys() == {
        f"spec.decode.{IN_TEMPLATE}.limits.memory",
        "spec.decode.podTemplate.spec.resources.limits.memory",
    }


def test_only_encoders_mount_the_stores_settings(children):
    cache = {"connector": "mooncake", "mooncake": {"storeConfigMapName": "s"}, "crossEncoderCache": {"enabled": True}}
    objects = children(encoder={}, encoderCache=cache)
    encoder = pod(objects, "encoder")
    (container,) = encoder["containers"]
    (volume,) = (each["name"] for each in encoder["volumes"] if each.get("configMap") == {"name": "s"})
    (folder,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume)

    assert {"name": "MOONCAKE_CONFIG_PATH", "value": f"{folder}/mooncake.json"} in container["env"]
    assert not any("configMap" in each for each in pod(objects)["volumes"])
