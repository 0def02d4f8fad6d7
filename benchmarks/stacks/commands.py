"""The other two stacks' engines. They get the commands that `epd run` would start, less this project's flags."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.pairs.work import TUNED_UCX
from epd_operator import render
from epd_operator.api.cluster import EPDCluster
from epd_operator.local.network import on_loopback
from epd_operator.local.objects import Objects
from epd_operator.local.plan import Planner

_OUR_FLAGS = ("--middleware=epd_connector.", "--ec-transfer-config=", "--kv-transfer-config=", "--shutdown-timeout=")


@dataclass(frozen=True)
class Engine:
    name: str
    role: str
    address: str
    argv: list[str]
    environment: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://{self.address}:8000"


def stock_engines(cluster: EPDCluster, others: list[dict], folder: Path, port: int) -> list[Engine]:
    """The port only decides which loopback addresses they get."""
    key = render.key_secret(render.Names.of(cluster), "no stock engine reads this key")
    pods = Planner(Objects([*render.render(on_loopback(cluster), "unused"), key, *others]), folder, port).pods()
    return [
        Engine(
            pod.name,
            pod.metadata["labels"]["epd.dev/role"],
            pod.address,
            [word for word in pod.containers[0].argv if not word.startswith(_OUR_FLAGS)],
            pod.containers[0].environment,
        )
        for pod in pods
        if not pod.is_router
    ]


def with_vllms_connectors(engine: Engine, embeddings: Path, device: str) -> Engine:
    flags = [] if engine.role == "encoder" else ["--enable-mm-embeds", _nixl(engine.role, device)]
    if engine.role != "decode":
        flags.append(_example_connector(engine.role, embeddings))
    side_channel = {} if engine.role == "encoder" else {"VLLM_NIXL_SIDE_CHANNEL_HOST": engine.address}
    return replace(engine, argv=[*engine.argv, *flags], environment=TUNED_UCX | engine.environment | side_channel)


def _nixl(role: str, device: str) -> str:
    config = {"kv_connector": "NixlConnector", "kv_role": "kv_producer" if role == "prefill" else "kv_consumer"}
    return f"--kv-transfer-config={json.dumps(config | {'kv_buffer_device': device})}"


def _example_connector(role: str, embeddings: Path) -> str:
    config = {
        "ec_connector": "ECExampleConnector",
        "ec_role": "ec_producer" if role == "encoder" else "ec_consumer",
        "ec_connector_extra_config": {"shared_storage_path": str(embeddings)},
    }
    return f"--ec-transfer-config={json.dumps(config)}"
