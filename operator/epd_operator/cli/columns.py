"""Tables as kubectl prints them."""

from collections.abc import Iterable, Iterator, Sequence


def columns(heads: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    table = [heads, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ("   ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
