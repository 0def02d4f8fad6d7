"""This module holds the arguments of `epd plan`."""

from dataclasses import dataclass
from enum import StrEnum


class Output(StrEnum):
    """Output lists the formats in which a plan can be printed."""

    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


@dataclass(frozen=True)
class Options:
    """Options holds the command's arguments."""

    file: str
    gpus: int
    gpu: str | None
    network: str
    encoder_gpu: str | None
    encoder_gpus: int | None
    model_config: str | None
    timings: str | None
    trace: str | None
    scale: float | None
    rate: float | None
    text_tokens: int | None
    images: float | None
    image_tokens: int | None
    output_tokens: int | None
    output: Output
    plot: str | None
    seed: int
