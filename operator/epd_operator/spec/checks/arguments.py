"""Rules about who may set a flag or a variable: the operator, all pools together, or any pool."""

from collections.abc import Iterator

from epd_operator.spec.cluster import Spec
from epd_operator.spec.flags import (
    CACHE_VARIABLES,
    OWNED_ENGINE_VARIABLES,
    OWNED_FLAGS,
    OWNED_ROUTER_VARIABLES,
    cache_setting,
    cache_settings,
)
from epd_operator.spec.problems import Problem
from epd_operator.spec.vllm_parser import all_args, read_flags


def _pool_field(owner: str) -> str:
    return "spec.POOL" if owner == "spec.engine" else owner


def owned_flags_are_left_alone(spec: Spec) -> Iterator[Problem]:
    for owner, args in all_args(spec).items():
        for flag in read_flags(args, owner):
            if owned := OWNED_FLAGS.get(flag.name):
                instead = owned.instead.format(pool=_pool_field(owner))
                yield Problem(flag.path, f"the operator owns {flag.name}: {instead}")


def variables_are_the_users_own(spec: Spec) -> Iterator[Problem]:
    lists = [("engine", spec.engine.env, OWNED_ENGINE_VARIABLES), ("router", spec.router.env, OWNED_ROUTER_VARIABLES)]
    lists += [(role, pool.env, OWNED_ENGINE_VARIABLES) for role, pool in spec.pools.items()]
    for owner, env, table in lists:
        seen = set()
        for index, variable in enumerate(env):
            path = f"spec.{owner}.env[{index}].name"
            if owned := table.get(variable.name):
                instead = owned.instead.format(pool=_pool_field(f"spec.{owner}"))
                yield Problem(path, f"the operator owns {variable.name}: {instead}")
            elif variable.name in seen:
                yield Problem(path, f"{variable.name} is set twice; keep one")
            seen.add(variable.name)


def pools_agree_on_cache_settings(spec: Spec) -> Iterator[Problem]:
    settings = [cache_settings(spec, role) for role in spec.pools]
    for role, pool in spec.pools.items():
        written = [(flag.path, cache_setting(flag), "args") for flag in read_flags(pool.args, f"spec.{role}")]
        written += [
            (f"spec.{role}.env[{index}].name", variable.name, "env")
            for index, variable in enumerate(pool.env)
            if variable.name in CACHE_VARIABLES
        ]
        for path, name, field in written:
            if name and any(other.get(name) != settings[0].get(name) for other in settings[1:]):
                yield Problem(
                    path,
                    f"{name} changes what the caches hold, so pools must agree on it; move it to spec.engine.{field}",
                )


CHECKS = (owned_flags_are_left_alone, variables_are_the_users_own, pools_agree_on_cache_settings)
