"""A real Mooncake Store: the master, and the ConfigMap that tells encoders where it is."""

import json
from contextlib import contextmanager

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


@contextmanager
def running_store(network):
    argv = [paths.CONNECTOR_PACKAGES / "mooncake" / "mooncake_master", "--rpc_address=127.0.0.1"]
    with Logged(network.inside(argv), engine.engine_environment() | engine.CONNECTOR_VARIABLES) as master:
        store = Endpoint("http://127.0.0.1:9003", network)
        master.until(lambda: store.responds("/metrics"), "Mooncake's master")
        yield store
