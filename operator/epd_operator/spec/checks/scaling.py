"""Rules about autoscaling, sleeping and profiling."""

from collections.abc import Iterator

from epd_operator.spec.fields.cluster import Spec
from epd_operator.spec.plan.flags import drafter
from epd_operator.spec.plan.pod_layout import variables
from epd_operator.spec.plan.vllm_parser import flags_of
from epd_operator.spec.problems import Problem, Risk

_LOADED_ONLY_ONCE = ("dummy", "ipc_cache", "runai_streamer_sharded", "sharded_state", "tensorizer")
_ASCEND_CONFIG = "--additional-config"
_NO_WAKING = "vllm-ascend refuses to wake from sleep with the NZ weight format on"
_NZ_OFF = f"set weight_nz_mode to 0 in {_ASCEND_CONFIG}"


def one_thing_scales_a_pool(spec: Spec) -> Iterator[Problem]:
    for role, pool in spec.pools.items():
        if not (scaling := pool.autoscaling):
            continue
        if pool.replicas:
            yield Problem(f"spec.{role}.replicas", "cannot stand beside autoscaling; keep one")
        if scaling.min_replicas > scaling.max_replicas:
            yield Problem(f"spec.{role}.autoscaling.minReplicas", f"is above maxReplicas, {scaling.max_replicas}")
        if scaling.target_in_flight >= (most := spec.router.limits.max_in_flight) * (spec.router.replicas or 1):
            yield Risk(
                f"spec.{role}.autoscaling.targetInFlight",
                f"may never be passed, as a router takes {most} requests; lower it, or raise router.limits.maxInFlight",
            )


def sleeping_is_enabled_first(spec: Spec) -> Iterator[Problem]:
    if spec.state == "Sleeping" and not spec.engine.sleep.enabled:
        yield Problem("spec.state", "Sleeping needs spec.engine.sleep.enabled, which restarts the pods")
    for role in spec.pools if spec.engine.sleep.enabled else ():
        if variable := variables(spec, role).get("VLLM_SERVER_DEV_MODE"):
            yield Problem(variable.path, "spec.engine.sleep sets VLLM_SERVER_DEV_MODE; remove it")


def level_two_can_reload_every_weight(spec: Spec) -> Iterator[Problem]:
    for role in spec.pools if spec.engine.sleep.enabled and spec.engine.sleep.level == 2 else ():
        flags = flags_of(spec, role)
        if (flag := flags.last("--load-format")) and flag.value in _LOADED_ONLY_ONCE:
            yield Problem(
                flag.path, f"vLLM cannot reload {flag.value} weights on waking; use spec.engine.sleep.level 1"
            )
        kept = flags.last("--sleep-preserve-parameter-names")
        if role != "encoder" and drafter(flags) and not (kept and {"draft.*", "*"} & set(kept.values)):
            yield Problem(
                "spec.engine.sleep.level",
                f"2 drops the {role} pool's draft model, which vLLM does not reload; "
                "use 1, or add --sleep-preserve-parameter-names=draft.* to its args",
            )


def ascend_can_wake(spec: Spec) -> Iterator[Problem]:
    """vllm-ascend has the NZ format on by default, and then raises in its worker's `wake_up`."""
    for role in spec.pools if spec.engine.accelerator == "ascend" and spec.engine.sleep.enabled else ():
        variable, flags = variables(spec, role).get("VLLM_ASCEND_ENABLE_NZ"), flags_of(spec, role)
        mode = flags.mapping(_ASCEND_CONFIG).get("weight_nz_mode")
        if variable and variable.value != "0":
            yield Problem(variable.path, f"{_NO_WAKING}; set VLLM_ASCEND_ENABLE_NZ to 0, and {_NZ_OFF}")
        elif variable and mode is None:
            yield Risk(variable.path, f"{_NO_WAKING}, and its later releases may ignore this variable; {_NZ_OFF}")
        elif mode not in (0, "0"):
            yield Problem("spec.engine.sleep.enabled", f"{_NO_WAKING}, which is its default; {_NZ_OFF}")


def ascend_has_one_profiler(spec: Spec) -> Iterator[Problem]:
    clash = "cannot be used with spec.engine.profiler, as vllm-ascend then refuses to profile; turn one off"
    for role in spec.pools if spec.engine.accelerator == "ascend" and spec.engine.profiler.enabled else ():
        if (variable := variables(spec, role).get("MSMONITOR_USE_DAEMON")) and variable.value != "0":
            yield Problem(variable.path, f"MSMONITOR_USE_DAEMON {clash}")
        flags = flags_of(spec, role)
        if (flag := flags.last(_ASCEND_CONFIG)) and flags.mapping(flag.name).get("msmonitor_use_daemon"):
            yield Problem(flag.path, f"msmonitor_use_daemon {clash}")


CHECKS = (
    one_thing_scales_a_pool,
    sleeping_is_enabled_first,
    level_two_can_reload_every_weight,
    ascend_can_wake,
    ascend_has_one_profiler,
)
