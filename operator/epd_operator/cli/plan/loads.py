"""This module reads the load of a plan, from the flags or from a trace."""

from collections.abc import Callable
from io import BufferedReader
from statistics import fmean
from typing import TypeVar

from epd_operator.api.cluster import Spec
from epd_operator.cli.inputs import opened
from epd_operator.cli.output import BAD_CALL, fail, file_name
from epd_operator.cli.plan.options import Options
from epd_simulator.planning.load import PEAK, Described, Load, Recorded
from epd_simulator.traces import Row, TraceError, read_trace

_Content = TypeVar("_Content")
_SIZES = ("text_tokens", "images", "image_tokens", "output_tokens")
_RATES = 1e-4, 1e6


def read_file(file: str, read: Callable[[BufferedReader], _Content]) -> _Content:
    """Return what is in a file or in standard input, or end the command with the line that is wrong."""
    try:
        with opened(file) as stream:
            return read(BufferedReader(stream))  # type: ignore[arg-type]
    except OSError as error:
        fail(BAD_CALL, f"cannot read {file_name(file)}: {error.strerror}")
    except TraceError as error:
        fail(BAD_CALL, f"{file_name(file)}{f':{error.line}' if error.line else ''}: {error}")


def read_load(options: Options, spec: Spec, most_tokens: int, notes: list[str]) -> tuple[Load, str]:
    """Return the load, and a line that describes it."""
    if (options.trace is None) == (options.rate is None):
        fail(BAD_CALL, "give the load either as --trace FILE or as --rate N")
    if options.trace is None:
        load, sizes = _described(options, most_tokens)
    elif given := [name for name in _SIZES if getattr(options, name) is not None]:
        fail(BAD_CALL, f"--{given[0].replace('_', '-')} goes with --rate; a trace has its own sizes")
    else:
        load, sizes = _recorded(options, _with_targets(options.trace, spec, notes), most_tokens, notes)
    if not _RATES[0] <= load.rate <= _RATES[1]:
        fail(
            BAD_CALL, f"the rate is {load.rate:g} requests a second, and must be from {_RATES[0]:g} to {_RATES[1]:,.0f}"
        )
    return load, f"{load.rate:,.4g} request{'s' * (load.rate != 1)} a second{sizes}"


def _described(options: Options, most_tokens: int) -> tuple[Load, str]:
    if options.scale is not None:
        fail(BAD_CALL, "--scale is for a trace; change --rate instead")
    if options.image_tokens and options.images is None:
        fail(BAD_CALL, "--image-tokens needs --images, the number of images in a prompt")
    text = 500 if options.text_tokens is None else options.text_tokens
    images, each, output = options.images or 0, options.image_tokens or 880, options.output_tokens or 200
    load = Described(options.rate or 0, text, images, each, output, most_tokens, options.seed)
    if load.usual > most_tokens:
        fail(BAD_CALL, f"a request has {load.usual:,} tokens with its response, but the model takes {most_tokens:,}")
    return load, f", of {_sizes(text, images, each, output)}"


def _with_targets(file: str, spec: Spec, notes: list[str]) -> list[Row]:
    """Return a trace's requests, but for those of tenants to whom `spec.slo` does not apply."""
    rows, batch = read_file(file, read_trace), {tenant.name for tenant in spec.router.tenants if tenant.priority < 0}
    kept = [row for row in rows if row.tenant not in batch]
    if not kept or kept[0].seconds == kept[-1].seconds:
        fail(BAD_CALL, f"{file_name(file)}: has too few requests of tenants whose priority is 0 or more")
    if len(kept) < len(rows):
        notes.append(f"{len(rows) - len(kept):,} requests of a negative priority have no targets, and are left out.")
    return kept


def _recorded(options: Options, rows: list[Row], most_tokens: int, notes: list[str]) -> tuple[Load, str]:
    taken = [row for row in rows if max(row.prompt, sum(row.items) + 1) + max(1, row.output) <= most_tokens]
    if too_long := len(rows) - len(taken):
        message = (
            f"{too_long:,} of the trace's {len(rows):,} requests have more than the model's {most_tokens:,} tokens"
        )
        if 2 * too_long > len(rows) or taken[0].seconds == taken[-1].seconds:
            fail(BAD_CALL, message)
        notes.append(f"{message}, and are left out.")
    load = Recorded.at_the_peak(taken, 1 if options.scale is None else options.scale)
    if not load.has_its_times:
        notes.append("The trace is too thin to show its bursts, so its requests arrive by chance.")
    peak = f" in the trace's busiest {PEAK // 60} minutes" if taken[-1].seconds - taken[0].seconds > PEAK else ""
    scaled = f", scaled by {options.scale:g}" if options.scale else ""
    return load, f"{peak}{scaled}, of {_sizes(*_means(list(load.rows)))}"


def _means(rows: list[Row]) -> tuple[float, float, float, float]:
    items = [item for row in rows for item in row.items]
    text, output = fmean(max(0, row.prompt - sum(row.items)) for row in rows), fmean(row.output for row in rows)
    return text, len(items) / len(rows), fmean(items or [0]), output


def _sizes(text: float, images: float, each: float, output: float) -> str:
    media = f", {images:.3g} image{'' if images == 1 else 's'} of {each:,.0f}" if images else ""
    return f"{text:,.0f} text tokens{media} and {output:,.0f} output tokens"
