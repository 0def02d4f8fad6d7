"""Settings of vllm-ascend that stand in the way of sleeping and profiling."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.user_pods import variables
from epd_operator.plan.vllm_parser import flags_of

_ASCEND_CONFIG = "--additional-config"
_NO_WAKING = "vllm-ascend refuses to wake from sleep with the NZ weight format on"
_NZ_OFF = f"set weight_nz_mode to 0 in {_ASCEND_CONFIG}"


def ascend_can_wake(spec: Spec) -> Iterator[FieldError]:
    """vllm-ascend has the NZ format on by default, and then raises in its worker's `wake_up`."""
    for role in spec.pools if spec.engine.accelerator == "ascend" and spec.engine.sleep.enabled else ():
        variable, flags = variables(spec, role).get("VLLM_ASCEND_ENABLE_NZ"), flags_of(spec, role)
        mode = flags.mapping(_ASCEND_CONFIG).get("weight_nz_mode")
        if variable and variable.value != "0":
            yield FieldError(variable.path, f"{_NO_WAKING}; set VLLM_ASCEND_ENABLE_NZ to 0, and {_NZ_OFF}")
        elif variable and mode is None:
            yield warning(variable.path, f"{_NO_WAKING}, and its later releases may ignore this variable; {_NZ_OFF}")
        elif mode not in (0, "0"):
            yield FieldError("spec.engine.sleep.enabled", f"{_NO_WAKING}, which is its default; {_NZ_OFF}")


def ascend_has_one_profiler(spec: Spec) -> Iterator[FieldError]:
    clash = "cannot be used with spec.engine.profiler, as vllm-ascend then refuses to profile; turn one off"
    for role in spec.pools if spec.engine.accelerator == "ascend" and spec.engine.profiler.enabled else ():
        if (variable := variables(spec, role).get("MSMONITOR_USE_DAEMON")) and variable.value != "0":
            yield FieldError(variable.path, f"MSMONITOR_USE_DAEMON {clash}")
        flags = flags_of(spec, role)
        if (flag := flags.last(_ASCEND_CONFIG)) and flags.mapping(flag.name).get("msmonitor_use_daemon"):
            yield FieldError(flag.path, f"msmonitor_use_daemon {clash}")


CHECKS = (ascend_can_wake, ascend_has_one_profiler)
