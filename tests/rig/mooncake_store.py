"""A real Mooncake Store: the master, and the ConfigMap that tells encoders where it is."""

import json
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from rig import engine, paths
from rig.asking import Endpoint
from rig.run import Logged

CONFIG_MAP = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "store"},
    "data": {
        "mooncake.json": json.dumps(
            {
                "metadata_server": "P2PHANDSHAKE",
                "master_server_address": "127.0.0.1:50051",
                "protocol": "tcp",
                "global_segment_size": "64MB",
                "local_buffer_size": "64MB",
            }
        )
    },
}


class Store(Endpoint):
    def metric(self, name):
        families = text_string_to_metric_families(self.request("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def is_up(self):
        with suppress(OSError):
            return self.request("/metrics").status == 200
        return False


@contextmanager
def running_store(network):
    argv = [paths.CONNECTOR_PACKAGES / "mooncake" / "mooncake_master", "--rpc_address=127.0.0.1"]
    with Logged(network.inside(argv), engine.engine_environment() | engine.CONNECTOR_VARIABLES) as master:
        store = Store("http://127.0.0.1:9003", network)
        master.until(store.is_up, "Mooncake's master")
        yield store
