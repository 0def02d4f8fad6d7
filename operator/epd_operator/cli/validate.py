"""`epd validate` reports what is wrong in files of resources."""

from typing import Annotated

import typer

from epd_operator.cli.inputs import load


def validate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="YAML or JSON files, or - for standard input.")],
) -> None:
    """Report every mistake in the files' EPDClusters. Needs no cluster."""
    load(files, announce=True)
