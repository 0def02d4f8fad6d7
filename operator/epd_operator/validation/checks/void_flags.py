"""Settings of vLLM's server that would not reach clients, because the router stands between."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError, warning
from epd_operator.plan.owned_flags import OWNED_ENGINE_VARIABLES
from epd_operator.plan.pod_layout import PodRole, main_container, pod_roles
from epd_operator.plan.user_pods import containers
from epd_operator.plan.vllm_parser import flags_of
from epd_operator.plan.void_flags import VOID_FLAGS, VOID_VARIABLES


def flags_reach_clients(spec: Spec) -> Iterator[FieldError]:
    for role in spec.pools:
        flags = flags_of(spec, role)
        for name, void in VOID_FLAGS.items():
            if (flag := flags.last(name)) and not void.holds_anyway(flag, spec):
                yield FieldError(flag.path, f"{name} would have no effect: {void.instead}")


def variables_reach_clients(spec: Spec) -> Iterator[FieldError]:
    for role in pod_roles(spec):
        for name, (path, value) in _variables(spec, role).items():
            if (void := VOID_VARIABLES.get(name)) and (value is None or not void.holds_anyway(value, spec)):
                yield FieldError(path, f"{name} would have no effect: {void.instead}")
            elif role == "router" and name == "VLLM_API_KEY":
                yield FieldError(path, f"{name} would have no effect: {OWNED_ENGINE_VARIABLES[name].instead}")


def middleware_sees_only_the_router(spec: Spec) -> Iterator[FieldError]:
    """It still runs, and only its author knows whether it needs a client's own request."""
    for role in spec.pools:
        if flag := flags_of(spec, role).last("--middleware"):
            yield warning(
                flag.path,
                "it sees the router's calls, without a client's key, address or own headers, and clients get none of "
                "its routes or headers; check keys with spec.router.apiKeySecretRef, and do the rest at a Gateway",
            )


def _variables(spec: Spec, role: PodRole) -> dict[str, tuple[str, str | None]]:
    """Returns where each variable is last named, and its value, which is None if it comes from elsewhere."""
    lists = {"router": spec.router.env} if role == "router" else {"engine": spec.engine.env, role: spec.pools[role].env}
    found = {
        variable.name: (f"spec.{owner}.env[{index}].name", None if variable.value_from else variable.value or "")
        for owner, env in lists.items()
        for index, variable in enumerate(env)
    }
    for container in containers(spec, role, main_container(role)):
        for variable in container["env"].items():
            value = None if variable["valueFrom"].value else variable["value"].value or ""
            found[variable["name"].value] = variable["name"].path, value
    return found


CHECKS = (flags_reach_clients, variables_reach_clients, middleware_sees_only_the_router)
