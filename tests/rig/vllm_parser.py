"""The parser of `vllm serve`. Run as a module, it writes the operator's list of vLLM's flags."""

import functools
import json

from rig.paths import CHECKOUT

FLAG_LIST = CHECKOUT / "operator/epd_operator/spec/vllm_flags.json"

_COUNTS = {0: "none", None: "one", "?": "optional", "+": "many"}
_TYPES = {int: "integer", float: "number"}
# The platform adds its own device to these, and this machine's is the CPU.
_CHOICES_VARY = {"--mm-processor-device"}


@functools.cache
def parsers():
    """That of `vllm`, and that of its `serve` command."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    main = FlexibleArgumentParser(prog="vllm")
    return main, ServeSubcommand().subparser_init(main.add_subparsers(dest="subparser"))


def parse(args):
    return parsers()[0].parse_args(["serve", *args])


def spellings():
    """Each action's option strings, those that help leaves out included."""
    found = {}
    for spelling, action in parsers()[1]._option_string_actions.items():
        found.setdefault(action, []).append(spelling)
    return found


def flag_list():
    lines = []
    for action, names in spellings().items():
        off = [name for name in names if name in getattr(action, "negative_option_strings", ())]
        name = next(name for name in names if name.startswith("--"))
        entry = {
            "values": _COUNTS[action.nargs],
            "aliases": [alias for alias in names if alias != name and alias not in off],
            "negations": off,
            "type": "mapping" if "valid JSON string" in (action.help or "") else _TYPES.get(action.type),
            "choices": sorted(map(str, action.choices or ())) if name not in _CHOICES_VARY else None,
        }
        lines.append(f"{json.dumps(name)}: {json.dumps({key: value for key, value in entry.items() if value})}")
    return "{\n" + ",\n".join(sorted(lines)) + "\n}\n"


if __name__ == "__main__":
    FLAG_LIST.write_text(flag_list())
