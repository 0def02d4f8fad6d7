"""Which pool keeps which cache on which disk, and what its connectors are told about them."""

from typing import NamedTuple

from epd_connector.settings import (
    CrossEncoderSettings,
    KVOffloadSettings,
    OffloadSettings,
    SharedStorageSettings,
    TierSettings,
)
from epd_operator.spec.fields.cluster import Spec
from epd_operator.spec.fields.engines import Role
from epd_operator.spec.fields.storage import KVOffload, Offload, SharedStorage, Tier
from epd_operator.spec.plan.links import prefilling_role

_HEADROOM = 64 << 20


class Disk(NamedTuple):
    name: str
    source: Tier | SharedStorage

    @property
    def mount(self) -> str:
        return f"/epd/disks/{self.name}"

    @property
    def folder(self) -> str:
        """Each use has a folder of its own, so several can name one volume. Users' stored entries are found here."""
        return f"{self.mount}/{self.name}"

    @property
    def scratch_size(self) -> int:
        """For an emptyDir, past whose limit the kubelet evicts the pod. The cap leaves out the directory's own size."""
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
    """Whether bundled encoders look for an item before they compute it."""
    cache = spec.encoder_cache
    return cache.connector == "bundled" and bool(encoder_offload(spec, "encoder") or cache.cross_encoder_cache.enabled)


def disks_of(spec: Spec, role: Role) -> list[Disk]:
    shared = shared_storage(spec)
    return [
        *_tiers("encoder", encoder_offload(spec, role)).values(),
        *([Disk("embeddings", shared)] if shared else []),
        *_tiers("kv", kv_offload(spec, role)).values(),
    ]


def encoder_cache_settings(spec: Spec, role: Role) -> dict[str, object]:
    """Only what this pool acts on, so that the other pools do not restart for a change to it."""
    settings: dict[str, object] = {}
    if offload := encoder_offload(spec, role):
        settings["offload"] = OffloadSettings.model_validate(_offload_settings("encoder", offload))
    if shared := shared_storage(spec):
        settings["shared_storage"] = SharedStorageSettings(
            folder=Disk("embeddings", shared).folder,
            size=shared.size if role == "encoder" else None,
            timeout=shared.timeout,
        )
    if role == "encoder" and (settings or reuses_embeddings(spec)):
        settings["cross_encoder_cache"] = CrossEncoderSettings(**spec.encoder_cache.cross_encoder_cache.model_dump())
    return settings


def kv_offload_settings(spec: Spec, role: Role, offload: KVOffload, fingerprint: str) -> KVOffloadSettings:
    """Each data rank has a region of memory of its own, and all share the disks' folders."""
    own = {"memory": offload.memory // spec.pools[role].parallelism.data, "fingerprint": fingerprint}
    return KVOffloadSettings.model_validate(_offload_settings("kv", offload) | own)


def _tiers(cache: str, offload: Offload | None) -> dict[str, Disk]:
    return {label: Disk(f"{cache}-{label}", tier) for label, tier in (offload.tiers if offload else {}).items()}


def _offload_settings(cache: str, offload: Offload) -> dict[str, object]:
    disks = _tiers(cache, offload).items()
    return {
        **{label: TierSettings(folder=disk.folder, size=disk.source.size) for label, disk in disks},
        "timeout": offload.timeout,
    }
