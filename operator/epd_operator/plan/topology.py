"""This module says which pool takes part in which transfer, and keeps which cache on which disk."""

from typing import NamedTuple

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec
from epd_operator.api.storage import KVOffload, Offload, SharedStorage, Tier

_HEADROOM = 64 << 20


def prefilling_role(spec: Spec) -> Role:
    return "prefill" if spec.prefill else "decode"


def receives_embeddings(spec: Spec, role: Role) -> bool:
    """Say whether the pool gets embeddings from encoders.

    A Mooncake push goes to one engine, so with it a decode pool behind prefill gets nothing. Bundled consumers pull,
    and decode does too: it needs the embeddings after a preemption or a failed KV transfer.
    """
    if not spec.encoder or role == "encoder":
        return False
    return spec.encoder_cache.connector == "bundled" or role == prefilling_role(spec)


def moves_embeddings(spec: Spec, role: Role) -> bool:
    return role == "encoder" or receives_embeddings(spec, role)


def moves_kv_cache(spec: Spec, role: Role) -> bool:
    return spec.prefill is not None and role != "encoder"


def uses_mooncake(spec: Spec) -> bool:
    return spec.encoder is not None and spec.encoder_cache.connector == "mooncake"


def uses_nixl(spec: Spec) -> bool:
    return spec.prefill is not None and spec.kv_cache.connector == "nixl"


def joins_mooncake_store(spec: Spec, role: Role) -> bool:
    return role == "encoder" and uses_mooncake(spec) and spec.encoder_cache.cross_encoder_cache.enabled


def mooncake_buffer_device(spec: Spec) -> str:
    return spec.encoder_cache.mooncake.buffer_device or spec.engine.profile.buffer_device


class Disk(NamedTuple):
    """A Disk is one volume on which a pod keeps a cache."""

    name: str
    source: Tier | SharedStorage

    @property
    def mount(self) -> str:
        return f"/epd/disks/{self.name}"

    @property
    def folder(self) -> str:
        """Return a folder for this use alone, so that several can name one volume. Stored entries are found here."""
        return f"{self.mount}/{self.name}"

    @property
    def scratch_size(self) -> int:
        """Return the sizeLimit of an emptyDir, or 0 for another volume. It leaves room for the directory itself."""
        if self.source.claim_name or self.source.host_path:
            return 0
        return -(-(self.source.size * 21 // 20 + _HEADROOM) >> 20) << 20


def encoder_offload(spec: Spec, role: Role) -> Offload | None:
    offload = spec.encoder_cache.offload
    return offload if role == "encoder" and offload and offload.tiers else None


def kv_offload(spec: Spec, role: Role) -> KVOffload | None:
    return spec.kv_cache.offload if role == prefilling_role(spec) else None


def shared_storage(spec: Spec) -> SharedStorage | None:
    return spec.encoder_cache.shared_storage if spec.encoder else None


def reuses_embeddings(spec: Spec) -> bool:
    """Say whether bundled encoders look for an item before they compute it."""
    cache = spec.encoder_cache
    return cache.connector == "bundled" and bool(encoder_offload(spec, "encoder") or cache.cross_encoder_cache.enabled)


def shared_disk(storage: SharedStorage) -> Disk:
    return Disk("embeddings", storage)


def disks_of(spec: Spec, role: Role) -> list[Disk]:
    shared = shared_storage(spec)
    return [
        *tier_disks("encoder", encoder_offload(spec, role)).values(),
        *([shared_disk(shared)] if shared else []),
        *tier_disks("kv", kv_offload(spec, role)).values(),
    ]


def tier_disks(cache: str, offload: Offload | None) -> dict[str, Disk]:
    return {label: Disk(f"{cache}-{label}", tier) for label, tier in (offload.tiers if offload else {}).items()}
