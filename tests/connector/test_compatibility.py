"""The part of tests/compatibility that needs vLLM: the classes, their metrics, and an old peer on their ports."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import vllm
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

import epd_connector
from compatibility.old_peer import old_consumer, release
from compatibility.pins import KEY, assert_pinned
from epd_connector.disk.faults import Fault
from epd_connector.vllm_adapter.weights import digest_model_files
from rig.engine import TINY_QWEN
from rig.scripted_cluster import Image
from rig.scripted_model import WIDTH, embeddings_of


@pytest.fixture
def cluster(engine_variables, synchronous_cluster, monkeypatch):
    monkeypatch.setenv("EPD_CACHE_KEY", KEY)
    return synchronous_cluster


def identity(**more):
    weights = digest_model_files(Path(TINY_QWEN))
    engine = {"vllm": vllm.__version__, "weights": weights, "dtype": "torch.float32", "quantization": "None"}
    return engine | {"fingerprint": "f"} | {name.replace("_", " "): value for name, value in more.items()}


def test_the_classes_are_what_vllm_loads():
    assert issubclass(epd_connector.EPDEncoderConnector, ECConnectorBase)
    assert issubclass(epd_connector.EPDKVConnector, KVConnectorBase_V1)
    assert issubclass(epd_connector.EPDOffloadingConnector, KVConnectorBase_V1)


def test_the_connectors_have_their_metrics(cluster, tmp_path):
    def make(kind, **options):
        made.append((kind, options["name"], options["labelnames"]))
        return kind(registry=registry, **options)

    made, registry = [], CollectorRegistry()
    kinds = {kind: partial(make, kind) for kind in (Counter, Gauge, Histogram)}
    tier = {"folder": str(tmp_path), "size": 1 << 20}
    config = cluster.start("pd", offload={"memory": 1 << 20, "ssd": tier}).scheduler.vllm_config
    for name in "EPDEncoderConnector", "EPDKVConnector", "EPDOffloadingConnector":
        getattr(epd_connector, name).build_prom_metrics(config, kinds, ["model_name", "engine"], {0: ["qwen", "0"]})

    facts = [f"disk reason={fault}" for fault in Fault]
    for kind, name, labels in (each for each in made if each[1].startswith("epd_")):
        facts += [" ".join([f"{name}_total" if kind is Counter else name, kind.__name__.lower(), *sorted(labels)])]
    for sample in (sample for family in registry.collect() for sample in family.samples if "epd_" in family.name):
        facts += [f"transfer {key}={value}" for key, value in sample.labels.items() if key in ("reason", "direction")]
    assert_pinned("engine-metrics", facts)


def test_an_old_consumer_reads_embeddings(cluster):
    encoder, image = cluster.start("encoder", ec={"fingerprint": "f"}), Image("uuid:a")
    offer = cluster.encode(encoder, image)["uuid:a"]["epd"]
    peer = {"host": os.environ["VLLM_HOST_IP"], "control": encoder.port, "data": encoder.port + 1}
    assert offer == {"lease": offer["lease"], "peer": peer, "size": image.size}
    with old_consumer(peer["host"], peer["data"]) as consumer:
        assert consumer.ask("Hello", identity(cache="encoder")) == ["Welcome", []]
        assert consumer.ask("ReadItem", "uuid:a", False) == ["Item", image.rows, WIDTH, "float32"]
        assert consumer.read(image.size) == embeddings_of("uuid:a", image.rows).numpy().tobytes()
    release(peer, offer["lease"])


def test_an_old_consumer_reads_pages(cluster):
    prefill = cluster.start("prefill", kv={"fingerprint": "f"})
    ticket = cluster.prefill(prefill, list(range(100, 110)), Image("uuid:a", 30), [7], cache_salt="tenant")["epd"]
    assert (ticket["tokens"], ticket["prompt"]) == (41, "af35e8fdde1b97550f8720ede2dda878")
    own = identity(
        cache="kv",
        length_that_picks_the_rotary_table="None",
        attention_backend="CPU_ATTN",
        cache_dtype="auto",
        block_size="16",
        page_layout="d4b02e6615e3e566",
    )
    (peer,) = ticket["peers"]
    with old_consumer(peer["host"], peer["data"]) as consumer, ThreadPoolExecutor(1) as pool:
        assert consumer.ask("Hello", own) == ["Welcome", [4, 4]]
        request = "ReadPages", "reader", ticket["lease"], ticket["prompt"], [[0, 1]], [[1, 3], [1, 3]]
        asking = pool.submit(consumer.ask, *request)
        cluster.run_until(asking.done, "a later step to tell the rank of the lease")
        kind, size = asking.result()
        pages = consumer.read(size)
    release(peer, ticket["lease"])
    assert (kind, hashlib.sha256(pages).hexdigest()[:16]) == ("Pages", "8525de6a13875a29")
