"""Rules about sleeping and waking."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError
from epd_operator.plan.cache_flags import drafter
from epd_operator.plan.user_pods import variables
from epd_operator.plan.vllm_parser import flags_of

_LOADED_ONLY_ONCE = ("dummy", "ipc_cache", "runai_streamer_sharded", "sharded_state", "tensorizer")


def sleeping_is_enabled_first(spec: Spec) -> Iterator[FieldError]:
    if spec.state == "Sleeping" and not spec.engine.sleep.enabled:
        yield FieldError("spec.state", "Sleeping needs spec.engine.sleep.enabled, which restarts the pods")
    for role in spec.pools if spec.engine.sleep.enabled else ():
        if variable := variables(spec, role).get("VLLM_SERVER_DEV_MODE"):
            yield FieldError(variable.path, "spec.engine.sleep sets VLLM_SERVER_DEV_MODE; remove it")


def level_two_can_reload_every_weight(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools if spec.engine.sleep.enabled and spec.engine.sleep.level == 2 else ():
        flags = flags_of(spec, role)
        if (flag := flags.last("--load-format")) and flag.value in _LOADED_ONLY_ONCE:
            yield FieldError(
                flag.path, f"vLLM cannot reload {flag.value} weights on waking; use spec.engine.sleep.level 1"
            )
        kept = flags.last("--sleep-preserve-parameter-names")
        if role != "encoder" and drafter(flags) and not (kept and {"draft.*", "*"} & set(kept.values)):
            yield FieldError(
                "spec.engine.sleep.level",
                f"2 drops the {role} pool's draft model, which vLLM does not reload; "
                "use 1, or add --sleep-preserve-parameter-names=draft.* to its args",
            )


CHECKS = (sleeping_is_enabled_first, level_two_can_reload_every_weight)
