"""This reads docstrings, and writes tables."""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from types import ModuleType


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])


def required(owner: str, text: str | None) -> str:
    """Return the text that describes something, as nothing may be left out of a reference."""
    if not text:
        raise ValueError(f"{owner} has no text for the reference")
    return text


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def attribute_docstrings(owner: type | ModuleType) -> dict[str, str]:
    """Return the string that follows each assignment in a class or a module, which Python itself does not keep."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    body = (
        tree.body if isinstance(owner, ModuleType) else next(x for x in tree.body if isinstance(x, ast.ClassDef)).body
    )
    found = {}
    for pair in itertools.pairwise(body):
        match pair:
            case (
                ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                found[name] = inspect.cleandoc(text)
    return found
