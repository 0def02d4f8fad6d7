"""The parser of `vllm serve`."""

import functools
from unittest import mock

from pydantic import TypeAdapter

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
