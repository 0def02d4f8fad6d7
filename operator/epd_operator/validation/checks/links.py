"""Rules about the connectors: their settings, and the engines that they can join."""

from collections.abc import Iterator

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from epd_connector.contracts.ranks import can_join
from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.cache_flags import drafter
from epd_operator.plan.topology import kv_offload, moves_kv_cache, uses_mooncake, uses_nixl
from epd_operator.plan.user_pods import variables
from epd_operator.plan.vllm_parser import flags_of
from epd_operator.validation.shape import reword

_BUNDLED_ONLY = {"mooncake": ("lease_timeout",), "nixl": ("buffer_size", "control_timeout", "transfer_timeout")}
_PACKED_HEADS = {"--kv-cache-dtype": "nvfp4", "--attention-backend": "rocm_attn"}


def connectors_accept_their_settings(spec: Spec) -> Iterator[FieldError]:
    for path, cache in ("spec.encoderCache", spec.encoder_cache), ("spec.kvCache", spec.kv_cache):
        try:
            if cache.connector == "bundled":
                cache.settings()
        except ValidationError as failure:
            for error in failure.errors():
                yield FieldError(".".join([path, *(to_camel(str(step)) for step in error["loc"])]), reword(error))


def settings_have_a_pool(spec: Spec) -> Iterator[FieldError]:
    if spec.encoder_cache.model_fields_set and not spec.encoder:
        yield warning("spec.encoderCache", "has no effect without an encoder pool; add spec.encoder or remove this")
    unused = sorted(spec.kv_cache.model_fields_set - {"offload"}) if not spec.prefill else []
    for name in unused:
        path = f"spec.kvCache.{to_camel(name)}" if spec.kv_cache.offload else "spec.kvCache"
        yield warning(path, "has no effect without a prefill pool; add spec.prefill or remove this")


def settings_suit_the_connector(spec: Spec) -> Iterator[FieldError]:
    for path, cache in ("spec.encoderCache", spec.encoder_cache), ("spec.kvCache", spec.kv_cache):
        for name in _BUNDLED_ONLY.get(cache.connector, ()):
            if name in cache.model_fields_set:
                yield warning(
                    f"{path}.{to_camel(name)}", f"has no effect, as {cache.connector} has no such setting; remove it"
                )


def written_leases_outlast_transfers(spec: Spec) -> Iterator[FieldError]:
    """One of the two has no effect with vLLM's connectors, so it counts only if the user wrote it."""
    for path, cache in ("spec.encoderCache", spec.encoder_cache), ("spec.kvCache", spec.kv_cache):
        written = {"lease_timeout", "transfer_timeout"} <= cache.model_fields_set
        if cache.connector != "bundled" and written and cache.lease_timeout <= cache.transfer_timeout:
            yield FieldError(
                f"{path}.leaseTimeout",
                f"must be longer than the transfer timeout ({cache.transfer_timeout:g}s), or it can end mid-transfer",
            )


def encryption_covers_every_link(spec: Spec) -> Iterator[FieldError]:
    path = "spec.security.encryptTransfers"
    if not spec.security.encrypt_transfers:
        return
    for used, name, field in (uses_mooncake(spec), "Mooncake", "encoderCache"), (uses_nixl(spec), "NIXL", "kvCache"):
        if used:
            yield FieldError(path, f"{name} cannot encrypt; set spec.{field}.connector to bundled, or remove this")
    if not spec.encoder and not spec.prefill:
        yield warning(path, "has no effect, as a decode pool alone transfers nothing; remove it")


def encoders_are_whole(spec: Spec) -> Iterator[FieldError]:
    if spec.encoder and spec.encoder.parallelism.data > 1:
        yield FieldError("spec.encoder.parallelism.data", "must be 1, as vLLM's encoders demand; add replicas instead")
    if spec.encoder and spec.encoder.parallelism.pipeline > 1:
        yield FieldError(
            "spec.encoder.parallelism.pipeline", "must be 1, because only the first stage encodes; add replicas instead"
        )


def kv_transfer_has_one_stage(spec: Spec) -> Iterator[FieldError]:
    if spec.prefill and spec.prefill.parallelism.pipeline > 1 and not uses_nixl(spec):
        yield FieldError(
            "spec.prefill.parallelism.pipeline",
            "must be 1, because the bundled KV connector cannot join pipeline stages; "
            "use tensor parallelism, or spec.kvCache.connector: nixl",
        )
    if spec.prefill and spec.decode.parallelism.pipeline > 1:
        yield FieldError(
            "spec.decode.parallelism.pipeline",
            "must be 1, because no KV connector can load into pipeline stages; use tensor parallelism instead",
        )


def tensor_sizes_can_be_joined(spec: Spec) -> Iterator[FieldError]:
    """NIXL's rule is the same as the bundled connector's."""
    if spec.prefill and not can_join(spec.prefill.parallelism.tensor, spec.decode.parallelism.tensor):
        yield FieldError(
            "spec.decode.parallelism.tensor",
            f"the KV connector cannot join it to prefill's {spec.prefill.parallelism.tensor}; "
            "make one a multiple of the other",
        )


def packed_heads_meet_equal_ranks(spec: Spec) -> Iterator[FieldError]:
    if not spec.prefill or uses_nixl(spec) or spec.prefill.parallelism.tensor == spec.decode.parallelism.tensor:
        return
    for name, packing in _PACKED_HEADS.items():
        if (flag := flags_of(spec, "decode").last(name)) and flag.value.lower() == packing:
            yield warning(
                flag.path,
                "packs a rank's KV heads together, so with unequal tensor sizes decode computes every prompt again, "
                "unless each rank has one KV head; remove it, or make the sizes equal",
            )


def context_is_not_split(spec: Spec) -> Iterator[FieldError]:
    if not spec.prefill:
        return
    staged = spec.prefill.parallelism.pipeline > 1
    for flags in flags_of(spec, "prefill"), flags_of(spec, "decode"):
        flag = flags.last("--decode-context-parallel-size")
        if flag and (flag.number or 1) > 1 and (staged or not uses_nixl(spec)):
            yield FieldError(
                flag.path,
                "only NIXL can move a cache that context parallelism has split, and not from pipeline stages; "
                "remove the flag, or use spec.kvCache.connector: nixl with one stage",
            )


def drafters_match(spec: Spec) -> Iterator[FieldError]:
    """A draft model has layers in the KV cache, so engines with different ones refuse each other's pages."""
    if not spec.prefill:
        return
    pair = flags_of(spec, "decode"), flags_of(spec, "prefill")
    if drafter(pair[0]) != drafter(pair[1]):
        names = "--speculative-config", "--spec-model", "--spec-method"
        flag = next(flag for flags in pair if drafter(flags) for name in names if (flag := flags.last(name)))
        yield FieldError(
            flag.path,
            "prefill and decode must have the same draft model, or no KV cache can move between them; "
            "give both the same method, model and revision",
        )


def kv_cache_stays_in_place(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flags, allocator = flags_of(spec, role), variables(spec, role).get("PYTORCH_CUDA_ALLOC_CONF")
        exempt = flags.on("--enable-cumem-allocator") or spec.engine.sleep.enabled
        if (
            (moves_kv_cache(spec, role) or kv_offload(spec, role))
            and allocator
            and "expandable_segments:True" in str(allocator.value)
            and not exempt
        ):
            yield FieldError(
                allocator.path,
                "vLLM refuses expandable_segments:True with a KV connector, as it can move pages; "
                "remove it, or add --enable-cumem-allocator",
            )


CHECKS = (
    connectors_accept_their_settings,
    settings_have_a_pool,
    settings_suit_the_connector,
    written_leases_outlast_transfers,
    encryption_covers_every_link,
    encoders_are_whole,
    kv_transfer_has_one_stage,
    tensor_sizes_can_be_joined,
    packed_heads_meet_equal_ranks,
    context_is_not_split,
    drafters_match,
    kv_cache_stays_in_place,
)
