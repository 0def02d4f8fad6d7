"""The parser of `vllm serve`. Run as a module, it writes the operator's list of vLLM's flags."""

import functools
import inspect
import json
from unittest import mock

from pydantic import TypeAdapter

from rig.paths import CHECKOUT

FLAG_LIST = CHECKOUT / "operator/epd_operator/spec/vllm_flags.json"

_COUNTS = {0: "none", None: "one", "?": "optional", "+": "many"}
_TYPES = {"int": "integer", "float": "number", "human_readable_int": "amount"}
# The platform adds its own device to these, and this machine's is the CPU.
_CHOICES_VARY = {"--mm-processor-device"}

_validator = functools.cache(TypeAdapter)


@functools.cache
def parsers():
    """That of `vllm`, and that of its `serve` command."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    main = FlexibleArgumentParser(prog="vllm")
    return main, ServeSubcommand().subparser_init(main.add_subparsers(dest="subparser"))


def parse(args):
    # vLLM builds a validator anew for each JSON value, which takes most of the time.
    with mock.patch("vllm.engine.arg_utils.TypeAdapter", _validator):
        return parsers()[0].parse_args(["serve", *args])


def spellings():
    """Each action's option strings, those that help leaves out included."""
    found = {}
    for spelling, action in parsers()[1]._option_string_actions.items():
        found.setdefault(action, []).append(spelling)
    return found


def _reader(action):
    """The function that converts a flag's value, without the wrapper that lets it be None."""
    reader = action.type
    while inspect.isfunction(reader) and (inner := inspect.getclosurevars(reader).nonlocals.get("return_type")):
        reader = inner
    return reader


def _type(action):
    return (
        "mapping"
        if "valid JSON string" in (action.help or "")
        else _TYPES.get(getattr(_reader(action), "__name__", ""))
    )


def _keys(action):
    """Only of a class that refuses all others, and has no validator that could rename one first."""
    reader = _reader(action)
    if getattr(reader, "__name__", "") != "parse_dataclass":
        return []
    kind = inspect.signature(reader).parameters["cls"].default
    strict = getattr(kind, "__pydantic_config__", {}).get("extra") == "forbid"
    if not strict or any(each.info.mode != "after" for each in kind.__pydantic_decorators__.model_validators.values()):
        return []
    return sorted(kind.__dataclass_fields__)


def flag_list():
    lines = []
    for action, names in spellings().items():
        off = [name for name in names if name in getattr(action, "negative_option_strings", ())]
        name = next(name for name in names if name.startswith("--"))
        entry = {
            "values": _COUNTS[action.nargs],
            "aliases": [alias for alias in names if alias != name and alias not in off],
            "negations": off,
            "type": _type(action),
            "keys": _keys(action),
            "choices": sorted(map(str, action.choices or ())) if name not in _CHOICES_VARY else None,
        }
        lines.append(f"{json.dumps(name)}: {json.dumps({key: value for key, value in entry.items() if value})}")
    return "{\n" + ",\n".join(sorted(lines)) + "\n}\n"


if __name__ == "__main__":
    FLAG_LIST.write_text(flag_list())
