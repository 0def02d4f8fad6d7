"""The part of tests/compatibility that needs vLLM: the classes and their metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

import epd_connector
from compatibility.pins import assert_pinned
from epd_connector.disk.faults import Fault


def test_the_classes_are_what_vllm_loads():
    assert issubclass(epd_connector.EPDEncoderConnector, ECConnectorBase)
    assert issubclass(epd_connector.EPDKVConnector, KVConnectorBase_V1)
    assert issubclass(epd_connector.EPDOffloadingConnector, KVConnectorBase_V1)


def test_the_connectors_have_their_metrics(synchronous_cluster, tmp_path):
    def make(kind, **options):
        made.append((kind, options["name"], options["labelnames"]))
        return kind(registry=registry, **options)

    made, registry = [], CollectorRegistry()
    kinds = {kind: partial(make, kind) for kind in (Counter, Gauge, Histogram)}
    tier = {"folder": str(tmp_path), "size": 1 << 20}
    config = synchronous_cluster.start("pd", offload={"memory": 1 << 20, "ssd": tier}).scheduler.vllm_config
    for name in "EPDEncoderConnector", "EPDKVConnector", "EPDOffloadingConnector":
        getattr(epd_connector, name).build_prom_metrics(config, kinds, ["model_name", "engine"], {0: ["qwen", "0"]})

    facts = [f"disk reason={fault}" for fault in Fault]
    for kind, name, labels in (each for each in made if each[1].startswith("epd_")):
        facts += [" ".join([f"{name}_total" if kind is Counter else name, kind.__name__.lower(), *sorted(labels)])]
    for sample in (sample for family in registry.collect() for sample in family.samples if "epd_" in family.name):
        facts += [f"transfer {key}={value}" for key, value in sample.labels.items() if key in ("reason", "direction")]
    assert_pinned("engine-metrics", facts)
