"""This reads recorded loads: a CSV of sizes, a Mooncake trace, or a router's log. The first line tells which."""

import csv
import io
import itertools
import json
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from statistics import fmean
from typing import Annotated, NamedTuple

import msgspec

from epd_connector.contracts.labels import ROLES
from epd_connector.contracts.work import Timings
from epd_router.prediction.prompt import Prompt
from epd_simulator.workloads import Request, Session, unique_request

MOONCAKE_BLOCK = 512
MOST_ROWS = 2_000_000
MOST_TOKENS = 1 << 24
_LONGEST_LINE = 1 << 20
_COLUMNS = ("seconds", "text_tokens", "output_tokens")
_SHARED_BLOCK = 1024

Tokens = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e15)]
Lines = Iterable[tuple[int, str]]


class TraceError(ValueError):
    """This says what is wrong in a file, and on which line if on one."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


class Row(NamedTuple):
    """A row is one request. `prompt` counts its items and its cached tokens too."""

    seconds: float
    prompt: int
    output: int
    items: Sequence[int] = ()
    cached: int = 0
    blocks: Sequence[int] = ()
    """The names of its prompt's blocks, which other rows may share."""
    tenant: str = ""


class _Mooncake(msgspec.Struct):
    timestamp: Seconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int] = []


class _LoggedTokens(msgspec.Struct):
    prompt: Tokens
    cached: Tokens
    items: list[Tokens]
    output: Tokens


class _Logged(msgspec.Struct):
    time: datetime
    status: int = 0
    tenant: str = ""
    seconds: Annotated[float, msgspec.Meta(ge=0, lt=1e9)] = 0
    tokens: _LoggedTokens | None = None
    timings: Timings | None = None


def read_trace(stream: io.BufferedReader) -> list[Row]:
    """Return the file's requests in the order of their arrival, or raise TraceError."""
    lines = _lines(stream)
    if not (first := next(lines, None)):
        raise TraceError("is empty")
    is_log = '"message"' in first[1] or first[1].startswith("epd: ")  # as `epd run` begins
    read = _from_log if is_log else _from_mooncake if "{" in first[1] else _from_csv
    rows = list(itertools.islice(read(itertools.chain([first], lines)), MOST_ROWS + 1))
    if len(rows) > MOST_ROWS:
        raise TraceError(f"has more than {MOST_ROWS:,} requests; give the busiest hour")
    rows.sort(key=lambda row: row.seconds)
    if not rows or rows[0].seconds == rows[-1].seconds:
        raise TraceError("has no rate, as it does not have requests at two different times")
    return rows


def read_timings(stream: io.BufferedReader) -> Timings:
    """Return the timings of a log that were learned from the most calls, or raise TraceError."""
    found = [line.timings for line in _logged(_lines(stream), "timings") if line.timings]
    found = [timings for timings in found if timings.speeds.keys() >= set(ROLES)]
    if not found:
        raise TraceError("has no timings; a router logs them once a minute while it serves requests")
    return max(found, key=lambda timings: timings.calls)


def sessions_of(rows: Sequence[Row], count: int) -> list[Session]:
    """Return so many requests, at a mean rate of one a second. The rows come again if they are too few, unshared."""
    generator, rows = random.Random(0), rows[:count]
    period = (rows[-1].seconds - rows[0].seconds) * len(rows) / (len(rows) - 1) or 1
    sessions = []
    for index in range(count):
        lap, row = index // len(rows), rows[index % len(rows)]
        start = (lap + (row.seconds - rows[0].seconds) / period) * len(rows)
        sessions.append(Session(start, [_request(row, lap, generator)]))
    return sessions


def _request(row: Row, lap: int, generator: random.Random) -> Request:
    if row.blocks:
        hashes = [hash((lap, block)) for block in row.blocks[: math.ceil(row.prompt / MOONCAKE_BLOCK)]]
        ends = [min(row.prompt, MOONCAKE_BLOCK * (index + 1)) for index in range(len(hashes))]
        return Request(Prompt(max(1, row.prompt), hashes, ends), max(1, row.output))
    # A log does not say which requests had a start in common, so all cached tokens are of one.
    shared = [end for end in range(_SHARED_BLOCK // 4, _SHARED_BLOCK, _SHARED_BLOCK // 4) if end <= row.cached]
    shared += range(_SHARED_BLOCK, row.cached + 1, _SHARED_BLOCK)
    text = row.prompt - sum(row.items) - max(shared, default=0)
    return unique_request(generator, text, row.items, row.output, shared)


def _lines(stream: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """Yield the lines that have anything, with their numbers. Only their numbers and keys are read, which are ASCII."""
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "replace")
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise TraceError("is too long for one request", number)
        if line.strip(" ,;\t\n"):
            yield number, line


def _from_csv(lines: Lines) -> Iterator[Row]:
    lines = iter(lines)
    number, header = next(lines)
    delimiter = max(",;\t", key=header.count)

    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]

    try:
        names = [name.lower() for name in cells(header)]
        if missing := [name for name in _COLUMNS if names.count(name) != 1]:
            raise ValueError(
                f"must have the column {missing[0]}, once; a CSV has {', '.join(_COLUMNS)} and may have image_tokens"
            )
        if misnamed := [name for name in names if "image" in name and "image_tokens" not in names]:
            raise ValueError(f"has the column {misnamed[0]}, but images are read from image_tokens")
        for number, line in lines:  # noqa: B007
            if len(values := cells(line)) != len(names):
                raise ValueError(f"has {len(values)} cells, but the header has {len(names)}")
            yield _csv_row(dict(zip(names, values, strict=True)), delimiter)
    except (ValueError, csv.Error) as error:
        raise TraceError(str(error), number) from None


def _csv_row(cells: dict[str, str], delimiter: str) -> Row:
    def tokens(column: str, cell: str) -> int:
        if not re.fullmatch(r"\d{1,8}(\.00?)?", cell, re.ASCII) or float(cell) > MOST_TOKENS:
            raise ValueError(f"{column} is {cell[:40]!r}, and must be a whole number from 0 to {MOST_TOKENS}")
        return int(float(cell))

    seconds = cells["seconds"] if delimiter == "," else cells["seconds"].replace(",", ".")
    if not re.fullmatch(r"(\d{1,15}\.?\d*|\.\d+)([eE][-+]?\d\d?)?", seconds, re.ASCII):
        raise ValueError(f"seconds is {seconds[:40]!r}, and must be a number that is not negative")
    items = [size for cell in cells.get("image_tokens", "").split() if (size := tokens("image_tokens", cell))]
    text, output = (tokens(column, cells[column]) for column in _COLUMNS[1:])
    return Row(float(seconds), text + sum(items), output, items)


def _from_mooncake(lines: Lines) -> Iterator[Row]:
    for number, line in lines:
        try:
            row = msgspec.json.decode(line, type=_Mooncake)
        except (ValueError, RecursionError) as error:
            raise TraceError(f"is not a request of a Mooncake trace: {error}", number) from None
        yield Row(row.timestamp / 1000, row.input_length, row.output_length, blocks=[*dict.fromkeys(row.hash_ids)])


def _from_log(lines: Lines) -> Iterator[Row]:
    """A request that was refused for the load counts too, with the mean response."""
    logged = ((line, line.tokens) for line in _logged(lines, "request") if line.tokens and line.status in (200, 429))
    rows = [
        Row(
            line.time.timestamp() - line.seconds,
            tokens.prompt,
            tokens.output,
            tokens.items,
            tokens.cached,
            tenant=line.tenant,
        )
        for line, tokens in itertools.islice(logged, MOST_ROWS + 1)
    ]
    if not (outputs := [row.output for row in rows if row.output]):
        raise TraceError("has no request that was served, with its tokens")
    usual = round(fmean(outputs))
    return (row if row.output else row._replace(output=usual) for row in rows)


def _logged(lines: Lines, message: str) -> Iterator[_Logged]:
    """Yield a log's lines of one kind. `kubectl logs --prefix` puts the pod's name in front of each."""
    for number, line in lines:
        if re.search(rf'"message": ?"{message}"', line):
            try:
                yield msgspec.json.decode(line[line.find("{") :], type=_Logged)
            except (ValueError, RecursionError) as error:
                raise TraceError(f"is not a line of a router's log: {error}", number) from None
