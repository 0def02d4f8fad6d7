"""Rules about vLLM's NIXL connector."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.topology import moves_kv_cache, uses_nixl
from epd_operator.plan.user_pods import variables
from epd_operator.plan.vllm_parser import flags_of

_SHORTEST_NIXL_LEASE = 6
_SCATTERED_HEADS = ("NHD", "LBNHC", "LHBNC", "BLNHC", "BHLNC")
_UNLESS_MLA = "unless the model uses MLA or has fewer KV heads than ranks"


def nixl_can_renew_its_lease(spec: Spec) -> Iterator[FieldError]:
    if spec.kv_cache.connector == "nixl" and spec.kv_cache.lease_timeout < _SHORTEST_NIXL_LEASE:
        yield FieldError(
            "spec.kvCache.leaseTimeout",
            f"NIXL renews a lease every sixth of it, in whole seconds; use {_SHORTEST_NIXL_LEASE}s or more",
        )


def nixl_knows_the_accelerator(spec: Spec) -> Iterator[FieldError]:
    if uses_nixl(spec) and spec.engine.profile.buffer_device not in ("cuda", "cpu"):
        yield FieldError(
            "spec.kvCache.connector", f"vLLM's NIXL connector cannot run on {spec.engine.accelerator}; use bundled"
        )


def context_is_split_over_all_ranks(spec: Spec) -> Iterator[FieldError]:
    for role, pool in spec.pools.items() if uses_nixl(spec) else ():
        flag = flags_of(spec, role).last("--decode-context-parallel-size")
        if not moves_kv_cache(spec, role) or not flag or (flag.number or 1) == 1:
            continue
        if flag.number == pool.parallelism.tensor:
            yield warning(flag.path, "with NIXL, engines start only if the model uses MLA; otherwise remove the flag")
        else:
            yield FieldError(flag.path, f"NIXL needs 1, or spec.{role}.parallelism.tensor ({pool.parallelism.tensor})")


def heads_can_be_regrouped(spec: Spec) -> Iterator[FieldError]:
    if not (spec.prefill and uses_nixl(spec)) or spec.prefill.parallelism.tensor == spec.decode.parallelism.tensor:
        return
    message = f"NIXL cannot join unequal tensor sizes with this, {_UNLESS_MLA}; remove it, or make the sizes equal"
    if (layout := variables(spec, "decode").get("VLLM_KV_CACHE_LAYOUT")) and layout.value in _SCATTERED_HEADS:
        yield warning(layout.path, message)
    if (flag := flags_of(spec, "decode").last("--kv-cache-dtype")) and flag.value.startswith("nvfp4"):
        yield warning(flag.path, message)


CHECKS = (nixl_can_renew_its_lease, nixl_knows_the_accelerator, context_is_split_over_all_ranks, heads_can_be_regrouped)
