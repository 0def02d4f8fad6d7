"""`epd ports` prints the port plan of a file's resource."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from epd_operator.cli.inputs import File, load
from epd_operator.cli.output import columns
from epd_operator.plan.ports import pod_ports


class Output(StrEnum):
    """Output lists the formats in which the plan can be printed."""

    TABLE = "table"
    JSON = "json"


def ports(
    file: File, output: Annotated[Output, typer.Option("--output", "-o", help="How to print them.")] = Output.TABLE
) -> None:
    """Print the port of every rank in each pool's pods."""
    cluster = load([file]).only_cluster(file, "epd ports prints the plan of one")
    rows = [
        {"pool": role, "name": planned.name, "port": planned.port, "dpRank": planned.dp_rank, "tpRank": planned.tp_rank}
        for role in cluster.spec.pools
        for planned in pod_ports(cluster.spec, role)
    ]
    if output is Output.JSON:
        typer.echo(json.dumps(rows, indent=2))
        return
    for line in columns(["POOL", "NAME", "PORT", "DP RANK", "TP RANK"], [row.values() for row in rows]):
        typer.echo(line)
