"""Which pools take part in each of the two links."""

from epd_connector.contracts.labels import Role
from epd_operator.api.cluster import Spec


def prefilling_role(spec: Spec) -> Role:
    return "prefill" if spec.prefill else "decode"


def receives_embeddings(spec: Spec, role: Role) -> bool:
    """A Mooncake push goes to one engine, so with it a decode pool behind prefill gets nothing.

    Bundled consumers pull, and decode does too: it needs the embeddings after a preemption or a failed KV transfer.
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
