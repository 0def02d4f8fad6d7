"""Rules about who may set a flag or a variable: the operator, all pools together, or any pool."""

from collections.abc import Iterator

from epd_operator.api.cluster import Spec
from epd_operator.api.field_error import FieldError
from epd_operator.plan.cache_flags import (
    CACHE_VARIABLES,
    PAGE_FLAGS,
    PAGE_VARIABLES,
    cache_setting,
    cache_settings,
)
from epd_operator.plan.owned_flags import OWNED_ENGINE_VARIABLES, OWNED_FLAGS, OWNED_ROUTER_VARIABLES
from epd_operator.plan.vllm_parser import all_args, flags_of, read_flags


def owned_flags_are_left_alone(spec: Spec) -> Iterator[FieldError]:
    for owner, args in all_args(spec).items():
        for flag in read_flags(args, owner):
            if owned := OWNED_FLAGS.get(flag.name):
                yield FieldError(flag.path, owned.refusal(flag.name, owner))


def variables_are_the_users_own(spec: Spec) -> Iterator[FieldError]:
    lists = [("engine", spec.engine.env, OWNED_ENGINE_VARIABLES), ("router", spec.router.env, OWNED_ROUTER_VARIABLES)]
    lists += [(role, pool.env, OWNED_ENGINE_VARIABLES) for role, pool in spec.pools.items()]
    for owner, env, table in lists:
        seen = set()
        for index, variable in enumerate(env):
            path = f"spec.{owner}.env[{index}].name"
            if owned := table.get(variable.name):
                yield FieldError(path, owned.refusal(variable.name, f"spec.{owner}"))
            elif variable.name in seen:
                yield FieldError(path, f"{variable.name} is set twice; keep one")
            seen.add(variable.name)


def pools_agree_on_cache_settings(spec: Spec) -> Iterator[FieldError]:
    settings = {role: cache_settings(spec, role) for role in spec.pools}
    for role, pool in spec.pools.items():
        written = [(flag.path, cache_setting(flag), "args") for flag in read_flags(pool.args, f"spec.{role}")]
        written += [
            (f"spec.{role}.env[{index}].name", variable.name, "env")
            for index, variable in enumerate(pool.env)
            if variable.name in CACHE_VARIABLES
        ]
        for path, name, field in written:
            exempt = "encoder" if name in PAGE_FLAGS | PAGE_VARIABLES else None
            others = [settings[other] for other in spec.pools if exempt not in (role, other)]
            if name and any(other.get(name) != settings[role].get(name) for other in others):
                yield FieldError(
                    path,
                    f"{name} changes what the caches hold, so pools must agree on it; move it to spec.engine.{field}",
                )


def prefill_takes_the_tools_that_decode_does(spec: Spec) -> Iterator[FieldError]:
    """Prefill is sent the client's request, tools included, and refuses it if it could not parse their calls."""
    if not spec.prefill:
        return
    prefill, decode = flags_of(spec, "prefill"), flags_of(spec, "decode")
    for name in "--enable-auto-tool-choice", "--tool-call-parser":
        if (flag := decode.on(name)) and prefill.value(name) != decode.value(name):
            yield FieldError(
                flag.path,
                f"prefill reads a request's tools too, so it needs the same {name}; move it to spec.engine.args",
            )


CHECKS = (
    owned_flags_are_left_alone,
    variables_are_the_users_own,
    pools_agree_on_cache_settings,
    prefill_takes_the_tools_that_decode_does,
)
