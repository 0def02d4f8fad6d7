"""How a command speaks, and how it gives up."""

from typing import NoReturn

import typer

BAD_RESOURCE, BAD_CALL = 1, 2


def say(message: str, *, err: bool = True) -> None:
    """One line, even if it quotes a key that holds line breaks, terminal codes or invisible spaces."""
    typer.echo("".join(char if char.isprintable() else ascii(char)[1:-1] for char in message), err=err)


def fail(status: int, message: str) -> NoReturn:
    say(f"error: {message}")
    raise typer.Exit(status)
