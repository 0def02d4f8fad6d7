"""The host memory that the connectors can take in one engine pod."""

from collections.abc import Iterator

from epd_connector.contracts.labels import Role
from epd_connector.contracts.ranks import BEYOND_THE_BUFFER, CHUNK_SIZE, MAX_STAGING_BUFFERS
from epd_operator.api.cluster import Spec
from epd_operator.plan.disks import encoder_offload, reuses_embeddings, shared_storage
from epd_operator.plan.links import joins_mooncake_store, mooncake_buffer_device, moves_embeddings, moves_kv_cache


def host_buffers(spec: Spec, role: Role) -> dict[str, int]:
    """Bytes for the whole pod, by the field that sets them, or by their use. An accelerator's memory is left out."""
    return dict([*_encoder_cache(spec, role), *_reuse(spec, role), *_kv_cache(spec, role)])


def _encoder_cache(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    cache, sizes = spec.encoder_cache, spec.pools[role].parallelism
    # An encoder's first rank serves the output. Every rank of a consumer's first stage holds a copy.
    holders = 1 if role == "encoder" else min(sizes.tensor * sizes.data, sizes.ranks_in_a_pod)
    # A Mooncake encoder stages outputs on the device that made them, whatever the buffer device.
    device = spec.engine.profile.buffer_device if role == "encoder" else mooncake_buffer_device(spec)
    if moves_embeddings(spec, role) and (cache.connector == "bundled" or device == "cpu"):
        yield "spec.encoderCache.bufferSize", holders * cache.buffer_size
    if moves_embeddings(spec, role) and cache.connector == "bundled":
        yield "the encoder connector's own use", holders * BEYOND_THE_BUFFER
    if joins_mooncake_store(spec, role):
        yield "spec.encoderCache.crossEncoderCache.readBufferSize", cache.cross_encoder_cache.read_buffer_size
        if device == "cpu":
            yield "spec.encoderCache.crossEncoderCache.maxPendingSize", cache.cross_encoder_cache.max_pending_size


def _reuse(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    sharing, offload = spec.encoder_cache.cross_encoder_cache, encoder_offload(spec, role)
    if role != "encoder" or spec.encoder_cache.connector != "bundled":
        return
    if reuses_embeddings(spec):
        for_a_peer = bool(offload and sharing.enabled)
        yield "spec.encoderCache.crossEncoderCache.readBufferSize", (1 + for_a_peer) * sharing.read_buffer_size
    if writers := bool(offload) + bool(shared_storage(spec)):
        yield "spec.encoderCache.crossEncoderCache.maxPendingSize", writers * sharing.max_pending_size


def _kv_cache(spec: Spec, role: Role) -> Iterator[tuple[str, int]]:
    if moves_kv_cache(spec, role) and spec.kv_cache.connector == "bundled":
        staging = min(spec.kv_cache.buffer_size, 2 * CHUNK_SIZE * MAX_STAGING_BUFFERS)
        yield "spec.kvCache.bufferSize", spec.pools[role].parallelism.ranks_in_a_pod * staging
