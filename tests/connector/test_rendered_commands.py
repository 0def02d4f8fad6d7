"""vLLM's own parser and connector classes read what the operator renders, and refuse what it refuses."""

import copy
import os
import re
from itertools import product
from unittest import mock

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from vllm.config import KVTransferConfig, LoRAConfig, ParallelConfig
from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory
from vllm.distributed.ec_transfer.ec_connector.mooncake.config import _RESERVATION_TTL_SECONDS, MooncakeECConfig
from vllm.distributed.kv_events import ZmqEventPublisher
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler import NixlBaseConnectorScheduler

from epd_connector.contracts.ranks import encoder_ports, prefill_ports
from epd_connector.contracts.settings import EncoderCacheSettings, KVCacheSettings, KVOffloadSettings
from epd_operator.api.caches import MOONCAKE_LEASE
from epd_operator.api.cluster import Spec
from epd_operator.local.plan import replica_templates
from epd_operator.local.variables import expand
from epd_operator.plan.flags import OWNED_ENGINE_VARIABLES
from epd_operator.plan.ports import plan_ports
from epd_operator.render import render
from epd_operator.render.pool import engine_args
from epd_operator.validation.validate import validate
from rig.paths import CHECKOUT
from rig.resources import resources
from rig.scripted_config import FULL, cache_config, engine_config, plain_attention
from rig.vllm_parser import parse

POD_IP = "127.3.2.1"


def as_started(container, children=()):
    """What `vllm serve` reads once the kubelet has filled in the pod's address, the key and the revision."""
    env, entries = {}, {key: text for child in children for key, text in child.get("data", {}).items()}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        found = entries.get(source.get("configMapKeyRef", {}).get("key"), "secret")
        env[variable["name"]] = POD_IP if "fieldRef" in source else found if source else expand(variable["value"], env)
    return parse([expand(arg, env) for arg in container["args"]]), env


def config_of(args, dp_rank=0):
    """A tiny model's configuration with the sizes and connectors of `args`, as this machine lacks their devices."""
    unset = dict.fromkeys(["ec_role", "ec_settings", "kv_role", "kv_settings"])
    config = engine_config(asynchronous=False, tp=args.tensor_parallel_size, layout="LBHNC", step_tokens=512, **unset)
    config.parallel_config.pipeline_parallel_size = args.pipeline_parallel_size
    config.parallel_config.data_parallel_size = args.data_parallel_size
    config.parallel_config.data_parallel_index = dp_rank
    config.ec_transfer_config, config.kv_transfer_config = args.ec_transfer_config, args.kv_transfer_config
    config.lora_config = LoRAConfig() if args.enable_lora else None
    config.model_config = copy.copy(config.model_config)
    config.model_config.multimodal_config = copy.copy(config.model_config.multimodal_config)
    config.model_config.multimodal_config.mm_processor_cache_gb = args.mm_processor_cache_gb
    return config


def assert_same_settings(read, cache):
    names = {"port", "buffer_size", "control_timeout", "transfer_timeout", "lease_timeout"}
    assert {name: getattr(read, name) for name in names} == {name: getattr(cache, name) for name in names}
    assert not read.encrypt


def encoder_cache_ports(args, cache):
    transfer = args.ec_transfer_config
    if cache.connector == "bundled":
        assert ECConnectorFactory.get_connector_class(transfer).__name__ == "EPDEncoderConnector"
        read = EncoderCacheSettings.model_validate(transfer.ec_connector_extra_config)
        assert_same_settings(read, cache)
        assert bool(read.shared_storage) == bool(cache.shared_storage)
        assert read.reuses == (transfer.is_ec_producer and bool(cache.offload or cache.cross_encoder_cache.enabled))
        ranks = encoder_ports(read.port, dp_size=args.data_parallel_size) if transfer.is_ec_producer else []
        return [port for rank in ranks for port in (rank.control, rank.data)]
    assert ECConnectorFactory.get_connector_class(transfer).__name__ == "ECMooncakeConnector"
    ranks = [MooncakeECConfig.from_vllm_config(config_of(args, dp)) for dp in range(args.data_parallel_size)]
    read, sharing = ranks[0], cache.cross_encoder_cache
    assert (read.control_host, read.protocol, read.pool_size) == (POD_IP, cache.mooncake.protocol, cache.buffer_size)
    assert read.push_wait_timeout_s == cache.transfer_timeout
    assert read.control_timeout_ms == pytest.approx(cache.control_timeout * 1000, abs=1)
    assert read.cross_encoder_cache == (sharing.enabled and read.is_producer)
    if read.cross_encoder_cache:
        assert read.store_max_pending_items == sharing.max_pending_items
        assert read.store_max_pending_bytes == sharing.max_pending_size
        assert read.store_read_buffer_bytes == sharing.read_buffer_size
    shards = range(args.tensor_parallel_size if read.is_consumer else 0)
    return [rank.control_port + tp_rank for rank, tp_rank in product(ranks, shards)]


def kv_cache_ports(args, env, cache):
    transfer = args.kv_transfer_config
    assert KVConnectorFactory.get_connector_class(transfer)
    if children := transfer.kv_connector_extra_config.get("connectors"):
        parts = [copy.copy(args) for _ in children]
        for part, child in zip(parts, children, strict=True):
            part.kv_transfer_config = KVTransferConfig(**child)
        return [port for part in parts for port in kv_cache_ports(part, env, cache)]
    if transfer.kv_connector == "EPDOffloadingConnector":
        read = KVOffloadSettings.model_validate(transfer.kv_connector_extra_config)
        assert (read.memory, read.tiers().keys()) == (
            cache.offload.memory // args.data_parallel_size,
            cache.offload.tiers.keys(),
        )
        return []
    if cache.connector == "bundled":
        read = KVCacheSettings.model_validate(transfer.kv_connector_extra_config)
        assert_same_settings(read, cache)
        ranks = prefill_ports(read.port, dp_size=args.data_parallel_size, tp_size=args.tensor_parallel_size)
        return [port for rank in ranks if transfer.is_kv_producer for port in (rank.control, rank.data)]
    ports = []
    for dp_rank in range(args.data_parallel_size):
        config = config_of(args, dp_rank)
        with mock.patch.dict(os.environ, env):
            scheduler = NixlBaseConnectorScheduler(
                config, "id", cache_config(config, blocks=8, spec=plain_attention(2), managers=FULL)
            )
        assert scheduler.side_channel_host == POD_IP
        assert 0 <= scheduler._kv_lease_duration - cache.lease_timeout < 1
        ports.append(scheduler.side_channel_port)
    return ports


def event_ports(args):
    for config in args.kv_events_config, args.ec_events_config:
        if config and config.enable_events:
            bound = config.endpoint if ZmqEventPublisher._is_bind_endpoint(config.endpoint) else None
            for endpoint, dp in product(filter(None, [bound, config.replay_endpoint]), range(args.data_parallel_size)):
                yield int(ZmqEventPublisher.offset_endpoint_port(endpoint, dp).rpartition(":")[2])


def assert_fields_arrive(args, spec, role):
    model, sizes = spec.model, spec.pools[role].parallelism
    assert (args.model_tag, args.revision, args.dtype) == (model.name, model.revision, model.dtype)
    assert (args.served_model_name, args.max_model_len) == (model.served_names or [model.name], model.max_model_len)
    assert (args.tensor_parallel_size, args.data_parallel_size) == (sizes.tensor, sizes.data)
    assert (args.pipeline_parallel_size, args.host) == (sizes.pipeline, POD_IP)
    assert f"--response-role={args.response_role}" in spec.engine.args
    assert args.hf_overrides == parse(["m", *spec.engine.args]).hf_overrides


def test_vllm_accepts_every_rendered_command_and_opens_the_planned_ports():
    seen = set()

    @settings(derandomize=True, max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(resources())
    def check(document):
        checked = validate(document)
        assert not checked.errors
        spec = checked.cluster.spec
        children = {(child["kind"], child["metadata"]["name"]): child for child in render(checked.cluster, "runtime:1")}
        for role in spec.pools:
            (container,) = children["Deployment", f"qwen-{role}"]["spec"]["template"]["spec"]["containers"]
            args, env = as_started(container, children.values())
            assert_fields_arrive(args, spec, role)
            assert {name for name in env if re.search("NIXL|MOONCAKE|^MC_", name)} <= OWNED_ENGINE_VARIABLES.keys()

            opened = [args.port, *event_ports(args)]
            opened += [ParallelConfig.data_parallel_rpc_port] if args.data_parallel_size > 1 else []
            opened += encoder_cache_ports(args, spec.encoder_cache) if args.ec_transfer_config else []
            opened += kv_cache_ports(args, env, spec.kv_cache) if args.kv_transfer_config else []
            assert sorted(opened) == sorted({planned.port for planned in plan_ports(spec, role)})
            assert sorted(opened) == sorted(port["containerPort"] for port in container["ports"])
        seen.add((spec.encoder and spec.encoder_cache.connector, spec.prefill and spec.kv_cache.connector))

    check()
    assert seen == set(product([None, "bundled", "mooncake"], [None, "bundled", "nixl"]))


@pytest.mark.parametrize("path", sorted((CHECKOUT / "examples").rglob("*.yaml")), ids=lambda path: path.name)
def test_vllm_accepts_the_commands_of_each_example(path):
    (document,) = (each for each in yaml.safe_load_all(path.read_text()) if each["kind"] == "EPDCluster")
    cluster = validate(document).cluster
    workloads = [child for child in render(cluster, "runtime:1") if child["kind"] in ("Deployment", "LeaderWorkerSet")]
    pods = [pod["spec"] for workload in workloads for pod in replica_templates(workload, "pod", POD_IP).values()]
    engines = [as_started(each)[0] for pod in pods for each in pod["containers"] if each["name"] == "vllm"]
    assert [(args.model_tag, args.nnodes, args.node_rank, args.headless) for args in engines] == [
        (cluster.spec.model.name, pool.parallelism.nodes, rank, rank > 0)
        for pool in cluster.spec.pools.values()
        for rank in range(pool.parallelism.nodes)
    ]


MOONCAKE = {"connector": "mooncake", "mooncake": {"protocol": "tcp"}}
SHARING = {"connector": "mooncake", "mooncake": {"storeConfigMapName": "s"}, "crossEncoderCache": {"enabled": True}}


def document_with(**fields):
    spec = {"model": {"name": "/m"}, "encoder": {}, "decode": {}, "encoderCache": MOONCAKE, **fields}
    return {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "qwen"}, "spec": spec}


def unchecked_args(document, role):
    spec = Spec.model_validate(document["spec"])
    return parse([expand(arg, {"VLLM_HOST_IP": POD_IP}) for arg in engine_args(spec, role, "fingerprint")])


@pytest.mark.parametrize(
    ("fields", "path", "complaint"),
    [
        ({"encoder": {"parallelism": {"tensor": 2}}}, "encoder.parallelism.tensor", "tensor_parallel_size=1"),
        ({"encoder": {"parallelism": {"pipeline": 2}}}, "encoder.parallelism.pipeline", "pipeline parallelism"),
        ({"encoder": {"parallelism": {"data": 2}}}, "encoder.parallelism.data", "data_parallel_size=1"),
        (
            {"encoderCache": SHARING, "encoder": {"args": ["--mm_processor_cache_gb", "0.0"]}},
            "encoder.args[0]",
            "mm_processor_cache_gb > 0",
        ),
    ],
)
def test_mooncake_refuses_the_encoders_that_we_refuse(fields, path, complaint):
    document = document_with(**fields)
    assert [error.path for error in validate(document).errors] == [f"spec.{path}"]
    with pytest.raises(ValueError, match=complaint):
        MooncakeECConfig.from_vllm_config(config_of(unchecked_args(document, "encoder")))


def test_mooncakes_last_port_is_ours():
    fits, spills = (
        document_with(decode={"parallelism": {"tensor": 4, "data": 2}}, encoderCache=MOONCAKE | {"port": port})
        for port in (65528, 65529)
    )
    assert not validate(fits).errors
    assert MooncakeECConfig.from_vllm_config(config_of(unchecked_args(fits, "decode"), dp_rank=1)).control_port == 65532
    assert [error.path for error in validate(spills).errors] == ["spec.encoderCache.port"]
    with pytest.raises(ValueError, match="65535"):
        MooncakeECConfig.from_vllm_config(config_of(unchecked_args(spills, "decode"), dp_rank=1))


@pytest.mark.parametrize(
    ("field", "key", "values"),
    [
        ("bufferSize", "ec_buffer_size", [0, -1, 1.5, True]),
        ("controlTimeout", "control_timeout_s", [0, -1, float("inf"), float("nan"), True]),
        ("transferTimeout", "push_wait_timeout_s", [0, -1, float("inf"), float("nan"), True]),
        ("crossEncoderCache.enabled", "cross_encoder_cache", ["true", 1]),
        ("crossEncoderCache.maxPendingItems", "store_max_pending_items", [0, 1.5, True]),
        ("crossEncoderCache.maxPendingSize", "store_max_pending_bytes", [0, 1.5, True]),
        ("crossEncoderCache.readBufferSize", "store_read_buffer_bytes", [0, 1.5, True]),
    ],
)
def test_mooncake_refuses_the_values_that_we_refuse(field, key, values):
    for value in values:
        cache = copy.deepcopy(SHARING)
        outer, _, inner = field.rpartition(".")
        (cache[outer] if outer else cache)[inner] = value
        assert [error.path for error in validate(document_with(encoderCache=cache)).errors] == [
            f"spec.encoderCache.{field}"
        ]

        args = unchecked_args(document_with(encoderCache=SHARING), "encoder")
        transfer = args.ec_transfer_config
        (vars(transfer) if hasattr(transfer, key) else transfer.ec_connector_extra_config)[key] = value
        with pytest.raises(ValueError, match=key):
            MooncakeECConfig.from_vllm_config(config_of(args))


def test_only_an_encoder_pool_can_share_embeddings():
    document = document_with(encoderCache=SHARING)
    args = unchecked_args(document, "decode")
    args.ec_transfer_config.ec_connector_extra_config["cross_encoder_cache"] = True
    with pytest.raises(ValueError, match="Encoder-only"):
        MooncakeECConfig.from_vllm_config(config_of(args))
    del document["spec"]["encoder"]
    assert [error.path for error in validate(document).errors] == ["spec.encoderCache.crossEncoderCache.enabled"]


def test_mooncakes_lease_is_the_one_that_we_check_against():
    assert MOONCAKE_LEASE == _RESERVATION_TTL_SECONDS


def test_nixl_refuses_pipeline_stages_on_decode_as_we_do():
    document = document_with(prefill={}, decode={"parallelism": {"pipeline": 2}}, kvCache={"connector": "nixl"})
    assert [error.path for error in validate(document).errors] == ["spec.decode.parallelism.pipeline"]
    config = config_of(unchecked_args(document, "decode"))
    connector = KVConnectorFactory.get_connector_class(config.kv_transfer_config)
    with pytest.raises(NotImplementedError, match="only for kv_producer"):
        connector(config, None, None)
