"""The arguments of `vllm serve` for each role."""

from collections.abc import Iterator

from epd_operator.render.environment import compact_json, literal
from epd_operator.spec import Spec
from epd_operator.spec.engines import Role
from epd_operator.spec.flags import OWNED_FLAGS, read_flags

_CONNECTORS = "epd_connector"


def engine_args(spec: Spec, role: Role, fingerprint: str) -> list[str]:
    users = spec.args_of(role)
    overridden = {flag.name for flag in read_flags(users)}
    rest = [
        *_from_fields(spec, role),
        f"--middleware={_CONNECTORS}.RequireClusterKey",
        *_encoder_cache(spec, role, fingerprint),
        *_kv_cache(spec, role, fingerprint),
        *(arg for arg in _defaults(spec, role) if arg.partition("=")[0] not in overridden),
        *users,
    ]
    return [literal(spec.model.name), "--host=$(VLLM_HOST_IP)", *map(literal, rest)]


def _from_fields(spec: Spec, role: Role) -> Iterator[str]:
    for name, owned in OWNED_FLAGS.items():
        value = owned.value(spec, spec.pools[role])
        if isinstance(value, list):
            yield from (name, *value)
        elif value is not None:
            yield f"{name}={value}"


def _defaults(spec: Spec, role: Role) -> Iterator[str]:
    yield "--disable-access-log-for-endpoints=/health,/metrics"
    if role == "encoder":
        # vLLM's guide to disaggregated encoders asks for both.
        yield from ("--enforce-eager", "--no-enable-prefix-caching")
        yield from spec.engine.profile.encoder_args


def _encoder_cache(spec: Spec, role: Role, fingerprint: str) -> Iterator[str]:
    if spec.encoder:
        config = {
            "ec_connector": "EPDEncoderConnector",
            "ec_connector_module_path": _CONNECTORS,
            # Decode consumes too: it needs the embeddings after a preemption or a failed KV transfer.
            "ec_role": "ec_producer" if role == "encoder" else "ec_consumer",
            "ec_connector_extra_config": spec.encoder_cache.settings(fingerprint).model_dump(),
        }
        yield f"--ec-transfer-config={compact_json(config)}"


def _kv_cache(spec: Spec, role: Role, fingerprint: str) -> Iterator[str]:
    if spec.prefill and role != "encoder":
        config = {
            "kv_connector": "EPDKVConnector",
            "kv_connector_module_path": _CONNECTORS,
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": spec.kv_cache.settings(fingerprint).model_dump(),
        }
        yield f"--kv-transfer-config={compact_json(config)}"
