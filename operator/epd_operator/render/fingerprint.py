"""This module computes the fingerprint, which tells apart pods whose caches must not mix."""

import hashlib
import json

from epd_operator.api.cluster import EPDCluster
from epd_operator.plan.flags import cache_settings, drafter
from epd_operator.plan.topology import uses_mooncake
from epd_operator.plan.vllm_parser import flags_of
from epd_operator.render.key import key_ref


def fingerprint(cluster: EPDCluster) -> str:
    """Return a digest of all that decides what the caches hold.

    It names entries on users' disks, so it omits this project's version and all that concerns only scale or speed.
    """
    spec = cluster.spec
    key = key_ref(cluster)
    parts = {
        "model": spec.model.name,
        "revision": spec.model.revision,
        "dtype": spec.model.dtype,
        "accelerator": spec.engine.accelerator,
        "image": spec.engine.effective_image,
        "flags": cache_settings(spec, "decode"),  # the checks have made sure that all pools agree
        "drafter": drafter(flags_of(spec, "decode")) if spec.prefill else {},
        # One connector's transfer parameters can kill an engine that runs another.
        "connectors": [spec.encoder_cache.connector, spec.kv_cache.connector],
        "encoders": spec.encoder is not None,  # without them, engines have no connector for embeddings
        "prefill": spec.prefill is not None,  # nor, without it, for KV cache
        "protocol": spec.encoder_cache.mooncake.protocol if uses_mooncake(spec) else None,
        "encrypted": spec.security.encrypt_transfers,
        "key": [key.name, key.key],
    }
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
