"""Arguments that vLLM's parser would refuse."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from epd_operator.spec.accelerators import VLLM_VERSION
from epd_operator.spec.cluster import Spec
from epd_operator.spec.flags import OWNED_FLAGS
from epd_operator.spec.problems import Problem, Risk
from epd_operator.spec.vllm_parser import (
    OPTIONS,
    SPELLINGS,
    Flag,
    Option,
    all_args,
    completions,
    is_flag,
    read_flags,
    read_json,
)


def arguments_are_flags(spec: Spec) -> Iterator[Problem]:
    for owner, args in all_args(spec).items():
        if args and not is_flag(args[0]):
            yield Problem(f"{owner}.args[0]", "must be a flag of vllm serve, such as --max-num-seqs=64")
        for index, arg in enumerate(args):
            if re.match(r"--?[a-zA-Z][-\w.]*\s", arg):
                yield Problem(f"{owner}.args[{index}]", "is not split at spaces; write --flag=value, or use two items")


def vllm_takes_each_flag(spec: Spec) -> Iterator[Problem]:
    """Another image may have a plugin or a patch that adds flags and choices."""
    unknown = Problem if spec.engine.image in (None, spec.engine.profile.image) else Risk
    for owner, args in all_args(spec).items():
        for flag in read_flags(args, owner):
            option = OPTIONS.get(flag.name)
            if flag.name in OWNED_FLAGS or re.search(r"\s", flag.name):
                continue
            if not option:
                yield unknown(flag.path, _not_a_flag(flag.name))
            elif mistake := _wrong_count(flag, option) or _wrong_type(flag, option):
                yield Problem(flag.path, f"{flag.name} {mistake}")
            elif option.choices and (wrong := [value for value in flag.values if not _is_choice(value, option)]):
                yield unknown(flag.path, f"{flag.name} cannot be {wrong[0]!r}; use one of {', '.join(option.choices)}")


def _not_a_flag(name: str) -> str:
    if several := completions(name):
        return f"{name} is short for several flags, such as {several[0]} and {several[1]}; write one in full"
    close = get_close_matches(f"--{name[:100].lstrip('-')}", SPELLINGS, n=1, cutoff=0.7)
    hint = f"did you mean {close[0]}?" if close else "vllm serve --help=all lists them"
    return f"vLLM {VLLM_VERSION} has no flag {name}; {hint}"


def _wrong_count(flag: Flag, option: Option) -> str | None:
    if flag.name == "--help":
        return "would end the engine at once; remove it"
    if option.values == "none" and (flag.values or flag.keys):
        opposite = f", or {option.negations[0]} for the opposite" if option.negations else ""
        return f"takes no value; write it alone{opposite}"
    if not flag.values and (flag.keys or option.values in ("one", "many")):
        return f"needs a value; write {'.'.join((flag.name, *flag.keys))}=VALUE"
    if len(flag.values) > 1 and (flag.keys or option.values != "many"):
        return f"takes one value, so {flag.values[1]!r} is left over; remove it, or make it a flag"
    return None


def _wrong_type(flag: Flag, option: Option) -> str | None:
    if flag.keys:
        return (
            f"has no keys; write {flag.name}=VALUE" if option.type in ("integer", "number") or option.choices else None
        )
    for value in flag.values:
        if option.type == "mapping" and value not in ("", "None") and not isinstance(read_json(value), dict):
            return f'needs a JSON object, not {value!r}; write it like {{"key": 1}}, with double quotes'
        if option.type in ("integer", "number"):
            try:
                int(value) if option.type == "integer" else float(value)
            except ValueError:
                return f"needs a {'whole ' if option.type == 'integer' else ''}number, not {value!r}"
    return None


def _is_choice(value: str, option: Option) -> bool:
    """vLLM folds the case and the dashes of some choices first."""
    choices = {choice.lower().replace("-", "_") for choice in option.choices}
    return (value or "None").lower().replace("-", "_") in choices


CHECKS = (arguments_are_flags, vllm_takes_each_flag)
