"""This writes the reference of `epd` from its help texts."""

import inspect
import textwrap
from enum import EnumType
from typing import Any

import typer
from hack.reference.markdown import required, table

from epd_operator.cli.app import app


def page() -> str:
    root: Any = typer.main.get_command(app)
    parts = ["# Commands", _description(root), _parameters(root)]
    for name, command in root.commands.items():
        parts += [f"## epd {name}", f"```text\n{_usage(command)}\n```", _description(command), _parameters(command)]
    return "\n\n".join(parts)


def _help(owner: Any) -> str:
    return inspect.cleandoc(required(f"the command or parameter {owner.name}", owner.help))


def _description(command: Any) -> str:
    paragraphs = _help(command).split("\n\n")
    return "\n\n".join(textwrap.fill(each, 120, break_on_hyphens=False) for each in paragraphs)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _usage(command: Any) -> str:
    options = [_spelling(each) for each in command.params if each.required and not _is_argument(each)]
    arguments = [each.metavar for each in command.params if _is_argument(each)]
    return " ".join(["epd", command.name, *options, "[OPTIONS]", *arguments])


def _spelling(parameter: Any) -> str:
    if _is_argument(parameter):
        return str(parameter.metavar)
    names, kind = ", ".join(sorted(parameter.opts, key=len)), parameter.type_descriptor.annotation
    if parameter.is_flag:
        return names
    if isinstance(kind, EnumType):
        return f"{names} {'|'.join(kind)}"
    return f"{names} {parameter.metavar or ('N' if kind is int else parameter.name.upper())}"


def _parameters(command: Any) -> str:
    return table(
        ("Argument", "Default", "Meaning"),
        ((f"`{_spelling(each)}`", _default(each), _help(each) + _range(each)) for each in command.params),
    )


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"


def _range(parameter: Any) -> str:
    return "" if parameter.max is None else f" From {parameter.min} to {parameter.max}."
