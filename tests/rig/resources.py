"""Valid resources of every shape, for property tests."""

import json

from hypothesis import strategies as st

from epd_operator.api.accelerators import PROFILES

TEXT = st.lists(
    st.sampled_from([*"a \"'\\#:=,.{}%é猫\n", "$", "$$", "$(VLLM_HOST_IP)", "$(EPD_CACHE_KEY)", "{{ x }}", "true"]),
    max_size=5,
).map("".join)
NAMES = TEXT.map(lambda text: f"m{text.replace(chr(10), '')}x")
SIZES = st.sampled_from(["1Mi", "1.5Gi", "1G", "1e9", 4_194_305])
TRANSFER_TIMEOUTS = st.sampled_from(["1ns", "500ms", 0.0015, "1m30s", 45])
LEASES = st.sampled_from(["91s", "2m0.5s", 3600])
VOLUMES = st.sampled_from([{}, {"claimName": "a"}, {"hostPath": "/mnt/$(VLLM_HOST_IP)"}])
TIERS = st.builds(lambda size, volume: {"size": size, **volume}, SIZES, VOLUMES)


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def first_ports(lowest):
    return st.integers(lowest, lowest + 900)


@st.composite
def events(draw, cache, lowest):
    config = {f"enable_{cache}_cache_events": draw(st.sampled_from([True, True, False]))}
    config |= draw(
        some(
            endpoint=(first_ports(lowest).map("tcp://*:{}".format) | st.just("tcp://collector:5557")),
            replay_endpoint=first_ports(lowest + 1000).map("tcp://*:{}".format),
        )
    )
    dotted = [f"--{cache}_events_config.{key}={value}" for key, value in config.items()]
    return draw(st.sampled_from([[], [f"--{cache}-events-config", json.dumps(config)], dotted]))


@st.composite
def encoder_cache(draw, connector, buffer_device):
    cache = draw(
        some(port=first_ports(14000), bufferSize=SIZES, controlTimeout=LEASES, transferTimeout=TRANSFER_TIMEOUTS)
    )
    if connector == "bundled":
        shared = st.fixed_dictionaries({"size": SIZES, "claimName": st.just("a")}, optional={"timeout": LEASES})
        offload = st.fixed_dictionaries({"ssd": TIERS}, optional={"hdd": TIERS, "timeout": LEASES})
        sharing = some(enabled=st.booleans(), readBufferSize=SIZES)
        return cache | draw(some(leaseTimeout=LEASES, sharedStorage=shared, offload=offload, crossEncoderCache=sharing))
    mooncake = draw(
        some(protocol=st.sampled_from(["rdma", "tcp"]), bufferDevice=st.sampled_from(["cpu", buffer_device]))
    )
    if draw(st.booleans()):
        mooncake["storeConfigMapName"] = "store"
        limits = some(maxPendingItems=st.integers(1, 99), maxPendingSize=SIZES, readBufferSize=SIZES)
        cache["crossEncoderCache"] = {"enabled": True, **draw(limits)}
    return cache | {"connector": connector, "mooncake": mooncake}


@st.composite
def resources(draw):
    accelerator = draw(st.sampled_from(sorted(PROFILES)))
    device = PROFILES[accelerator].buffer_device
    ec = draw(st.sampled_from(["mooncake", "bundled", None]))
    kv = draw(st.sampled_from(["bundled", None] if device == "npu" else ["nixl", "bundled", None]))
    tensor, few = st.sampled_from([1, 2, 4, 8]), st.integers(1, 3)

    def pool(**sizes):
        args = [*draw(events("kv", 9000)), *draw(events("ec", 11000))]
        return {"parallelism": {name: draw(size) for name, size in sizes.items()}, "args": args}

    model = some(
        revision=NAMES,
        servedNames=st.lists(NAMES, min_size=1, max_size=2, unique=True),
        dtype=st.sampled_from(["auto", "bfloat16", "half", "float"]),
        maxModelLen=st.integers(1, 2**20),
    )
    spec = {
        "model": {"name": f"org/{draw(NAMES)}", **draw(model)},
        "engine": {
            "accelerator": accelerator,
            "image": "registry.example/vllm:1",
            "args": [f"--response-role={draw(TEXT)}", "--hf-overrides", json.dumps({"note": draw(TEXT)})],
        },
        "decode": pool(tensor=tensor, data=few, pipeline=st.just(1) if kv else few),
    }
    if ec:
        spec["encoder"] = pool(tensor=tensor if ec == "bundled" else st.just(1))
        spec["encoderCache"] = draw(encoder_cache(ec, device))
    if kv:
        spec["prefill"] = pool(tensor=tensor, data=few, pipeline=few if kv == "nixl" else st.just(1))
        bundled = {"bufferSize": SIZES, "transferTimeout": TRANSFER_TIMEOUTS} if kv == "bundled" else {}
        spec["kvCache"] = {"connector": kv, **draw(some(port=first_ports(20000), leaseTimeout=LEASES, **bundled))}
    if device != "npu" and draw(st.booleans()):
        spec.setdefault("kvCache", {})["offload"] = draw(some(memory=st.just("3Gi"), ssd=TIERS, hdd=TIERS))
    return {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "qwen"}, "spec": spec}
