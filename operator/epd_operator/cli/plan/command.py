"""This module declares `epd plan`. The simulator is imported only when it runs."""

from typing import Annotated

import typer

from epd_operator.cli.inputs import File
from epd_operator.cli.plan.options import Options, Output

_MOST_GPUS, _MOST_TOKENS = 4096, 1 << 24
_MACHINES, _LOAD = "Machines", "Load"


def _option(panel: str, text: str, metavar: str = "N", least: int | None = None, most: int | None = None) -> object:
    return typer.Option(help=text, metavar=metavar, min=least, max=most, rich_help_panel=panel, show_default=False)


def plan(
    file: File,
    gpus: Annotated[int, _option(_MACHINES, "How many accelerators there are.", "N", 1, _MOST_GPUS)],
    gpu: Annotated[str | None, _option(_MACHINES, "h100, h200, b200, a100, l40s, l4 or mi300x.", "CARD")] = None,
    network: Annotated[str, _option(_MACHINES, "For each accelerator. Left out: 100Gbit.", "SPEED")] = "100Gbit",
    encoder_gpu: Annotated[str | None, _option(_MACHINES, "The encoders' card. Left out: the same.", "CARD")] = None,
    encoder_gpus: Annotated[
        int | None, _option(_MACHINES, "How many of those, beside --gpus. Left out: among them.", "N", 1, _MOST_GPUS)
    ] = None,
    model_config: Annotated[
        str | None, _option(_MACHINES, "The model's config.json. Left out: from its folder or the hub.", "FILE")
    ] = None,
    timings: Annotated[
        str | None, _option(_MACHINES, "A router's log, whose learned speeds take the place of --gpu.", "FILE")
    ] = None,
    trace: Annotated[str | None, _option(_LOAD, "A CSV, a Mooncake trace or a router's log.", "FILE")] = None,
    scale: Annotated[float | None, _option(_LOAD, "Plan for so many times the trace's rate.")] = None,
    rate: Annotated[float | None, _option(_LOAD, "Requests a second, in place of a trace.")] = None,
    text_tokens: Annotated[
        int | None, _option(_LOAD, "The mean in a prompt. Left out: 500.", "N", 0, _MOST_TOKENS)
    ] = None,
    images: Annotated[float | None, _option(_LOAD, "The mean in a prompt. Left out: 0.", "N", 0, 256)] = None,
    image_tokens: Annotated[
        int | None, _option(_LOAD, "The mean in an image. Left out: 880, about 720p.", "N", 1, _MOST_TOKENS)
    ] = None,
    output_tokens: Annotated[
        int | None, _option(_LOAD, "The mean in a response. Left out: 200.", "N", 1, _MOST_TOKENS)
    ] = None,
    output: Annotated[
        Output, typer.Option("--output", "-o", help="A table, its figures, or the resource with the best layout.")
    ] = Output.TABLE,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw latency against load, as SVG, PNG or PDF.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Another one draws other requests for --rate.")] = 0,
) -> None:
    """Say whether to split the file's model and into how many engines, from a simulation. Needs no cluster."""
    options = Options(**locals())
    from epd_operator.cli.plan.run import run

    run(options)
