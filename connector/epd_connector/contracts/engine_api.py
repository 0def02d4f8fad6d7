"""This module defines the routes that our middleware adds to an engine for the router, and their bodies."""

import msgspec

LOADED_PATH = "/epd/loaded"
DRY_RUN_PATH = "/epd/dry-run"

ABORTED_TYPE = "RequestAbortedError"
"""The `type` of the error, in a body or a stream's last event, that tells the router that a request was aborted."""


class Loaded(msgspec.Struct, frozen=True):
    """An engine reports in this what it has loaded, as far as vLLM's own `/v1/models` does not."""

    weights: str = ""
    """The model with its hub commit, or a digest of its local files. Empty if the engine does not say."""
    commit: str | None = None
    takes_any_name: bool = False
    """Whether it may serve a model name that it does not list."""


class DryRun(msgspec.Struct):
    """A dry run is a request without its media, which an engine validates and does not run."""

    path: str
    request: dict[str, object]
    items: dict[str, int]
    """How many were taken out, by modality."""


class DryRunResult(msgspec.Struct):
    """This says whether vLLM would refuse the request of a dry run."""

    refused: bool
