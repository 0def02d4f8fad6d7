"""What users have stored is found by these names. A release that changes one has lost it."""

import contextlib
import shutil

import vllm

from epd_connector.contracts.keys import ClusterKey
from epd_connector.contracts.metrics import Stats
from epd_connector.contracts.settings import CrossEncoderSettings
from epd_connector.disk.store import DiskStore
from epd_connector.encoder import disk_cache
from epd_connector.encoder.receiver import as_tensor
from epd_connector.vllm_adapter.engine import digest_model_files
from epd_connector.vllm_adapter.offloading import tier as offloading_tier
from rig.disks import FORMAT_1, FORMAT_1_IDENTITY, FORMAT_1_KEY, MIB, shared


def test_embeddings_in_format_1_are_read(tmp_path):
    disks = shared(shutil.copytree(FORMAT_1, tmp_path / "embeddings"))
    stored = disk_cache.DiskCache(disks, ClusterKey(FORMAT_1_KEY), FORMAT_1_IDENTITY, CrossEncoderSettings(), Stats())
    with contextlib.closing(stored.store):
        assert as_tensor(stored.read("uuid:picture", MIB)).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_identities_are_those_of_format_1(synchronous_cluster, tmp_path, monkeypatch):
    identities = []

    def open_store(disks, key, identity, stats):
        identities.append(dict(identity))
        return DiskStore(disks, key, identity, stats)

    for module in disk_cache, offloading_tier:
        monkeypatch.setattr(module, "DiskStore", open_store)
    tiers = {"ssd": {"folder": str(tmp_path), "size": MIB}}
    synchronous_cluster.start("encoder", ec={"offload": tiers, "fingerprint": "f"})
    engine = synchronous_cluster.start("pd", tp=2, offload={"memory": MIB, "fingerprint": "f", **tiers})

    (group,) = engine.scheduler.kv_cache_config.kv_cache_groups
    layers = ", ".join(f'"{name}": "{spec!r}"' for name, spec in group.kv_cache_specs.items())
    rank = f'{{"backends": ["CPU_ATTN"], "layers": {{{layers}}}}}'
    engine_identity = {"vllm": vllm.__version__, "dtype": "torch.float32", "quantization": "None", "fingerprint": "f"}
    assert len({identity.pop("weights") for identity in identities}) == 1
    assert identities == [
        engine_identity | {"cache": "encoder"},
        engine_identity
        | {
            "cache": "kv",
            "cache dtype": "auto",
            "max length": "1024",
            "page layout": "LBNHC",
            "parallel sizes": "2,1",
            "context parallel sizes": "1,1,1",
            "ranks": f"[{rank}, {rank}]",
            "chunk size": "32768",
        },
    ]


def test_local_weights_have_the_digest_of_format_1(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 10_000)
    assert digest_model_files(tmp_path) == "8569425d9b2d5b464e5a55f050d31e65"
