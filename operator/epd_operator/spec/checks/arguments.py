"""Rules about the flags and variables that users add."""

import re
from collections.abc import Iterator

from epd_operator.spec.cluster import Spec
from epd_operator.spec.flags import (
    CACHE_FLAGS,
    OWNED_ENGINE_VARIABLES,
    OWNED_FLAGS,
    OWNED_ROUTER_VARIABLES,
    cache_flags,
    is_flag,
    read_flags,
)
from epd_operator.spec.problems import Problem, Risk


def _all_args(spec: Spec) -> dict[str, list[str]]:
    return {"spec.engine": spec.engine.args} | {f"spec.{role}": pool.args for role, pool in spec.pools.items()}


def arguments_are_flags(spec: Spec) -> Iterator[Problem]:
    for owner, args in _all_args(spec).items():
        if args and not is_flag(args[0]):
            yield Problem(f"{owner}.args[0]", "must be a flag of vllm serve, such as --max-num-seqs=64")
        for index, arg in enumerate(args):
            if re.match(r"--[-\w.]+\s", arg):
                yield Problem(f"{owner}.args[{index}]", "is not split at spaces; write --flag=value, or use two items")


def owned_flags_are_left_alone(spec: Spec) -> Iterator[Problem]:
    for owner, args in _all_args(spec).items():
        for flag in read_flags(args):
            if owned := OWNED_FLAGS.get(flag.name):
                instead = owned.instead.format(pool="spec.POOL" if owner == "spec.engine" else owner)
                yield Problem(f"{owner}.args[{flag.index}]", f"the operator owns {flag.name}: {instead}")


def pools_agree_on_cache_flags(spec: Spec) -> Iterator[Problem]:
    settings = [cache_flags(spec.args_of(role)) for role in spec.pools]
    for role, pool in spec.pools.items():
        for flag in read_flags(pool.args):
            if flag.name in CACHE_FLAGS and len({setting.get(flag.setting) for setting in settings}) > 1:
                yield Problem(
                    f"spec.{role}.args[{flag.index}]",
                    f"{flag.name} changes what the caches hold, so pools must agree on it; move it to spec.engine.args",
                )


def encoders_can_return_metadata(spec: Spec) -> Iterator[Problem]:
    """On a hit in the shared-memory cache, the encoder's scheduler never sees the item's shape."""
    for owner, args in _all_args(spec).items():
        for flag in read_flags(args) if spec.encoder and owner in {"spec.engine", "spec.encoder"} else ():
            if flag.name == "--mm-processor-cache-type" and flag.values == ("shm",):
                yield Risk(
                    f"{owner}.args[{flag.index}]",
                    "with shm an encoder cannot describe media that it has seen before, so the other pools "
                    "preprocess it again; use lru on encoders",
                )


def pruned_videos_stay_on_one_engine(spec: Spec) -> Iterator[Problem]:
    """vLLM corrects a pruned video's positions when it reads the embeddings, which decode never does."""
    for owner, args in _all_args(spec).items():
        for flag in read_flags(args) if spec.prefill else ():
            if flag.name == "--video-pruning-rate" and not re.fullmatch(r"[0.]*", "".join(flag.values)):
                yield Problem(
                    f"{owner}.args[{flag.index}]",
                    "decode would continue a pruned video at the wrong positions; remove the flag or spec.prefill",
                )


def variables_are_the_users_own(spec: Spec) -> Iterator[Problem]:
    lists = [("engine", spec.engine.env, OWNED_ENGINE_VARIABLES), ("router", spec.router.env, OWNED_ROUTER_VARIABLES)]
    lists += [(role, pool.env, OWNED_ENGINE_VARIABLES) for role, pool in spec.pools.items()]
    for owner, env, table in lists:
        seen = set()
        for index, variable in enumerate(env):
            path = f"spec.{owner}.env[{index}].name"
            if owned := table.get(variable.name):
                yield Problem(path, f"the operator owns {variable.name}: {owned.instead}")
            elif variable.name in seen:
                yield Problem(path, f"{variable.name} is set twice; keep one")
            seen.add(variable.name)


CHECKS = (
    arguments_are_flags,
    owned_flags_are_left_alone,
    pools_agree_on_cache_flags,
    encoders_can_return_metadata,
    pruned_videos_stay_on_one_engine,
    variables_are_the_users_own,
)
