"""Find the header and the data among the rows of a sheet or a text file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table, require_few_columns
from secure_dbfed.errors import InputError, listing

Row = tuple[int, list[str]]  # its number in the file, and its cells

_ROWS_SEARCHED = 50
_CELLS_AT_ONCE = 200_000


def table_from_rows(
    name: str, rows: Iterator[Row], known: Sequence[str], separator: str | None
) -> Table:
    """`known` are the expected names, which a file without a header takes in order."""
    rows = (row for row in rows if "".join(row[1]).strip())
    head = list(islice(rows, 1))
    if not head:
        raise InputError(f"{name} is empty: it has no rows of data.")
    require_few_columns(name, _extent(head[0][1]))
    head += islice(rows, _ROWS_SEARCHED - 1)
    widest = max(_extent(cells) for _, cells in head)
    require_few_columns(name, widest)

    place = _named_header(name, head, known) if known else _unknown_header(head)
    if place is None:
        title_rows = start = _first_data_row(name, head, known, separator)
        header = list(known)
    else:
        title_rows, start, header = place, place + 1, head[place][1]
    # A sheet omits trailing empty cells. In a text file a short row has lost some cell.
    needed = _extent(header) if separator else 0
    width = needed or max(len(header), widest)

    notes = []
    if title_rows:
        notes.append(f"{name}: the text above row {head[title_rows][0]} was read as a title.")
    data = _without_repeats(name, chain(head[start:], rows), header, notes)
    if separator:
        data = _noting_longer_rows(name, data, notes)
    columns, lines = _columns(name, data, needed, width)
    table = Table.of(name, [*header, *[""] * width][:width], columns, lines, separator)
    return replace(table, notes=notes, headerless=place is None)


def _unknown_header(head: list[Row]) -> int:
    """The first row that is mostly filled, unless a fuller row of names follows it."""
    filled = [_filled(cells) for _, cells in head]
    place = next(place for place, count in enumerate(filled) if count > max(filled) / 2)
    for below in range(place + 1, len(head) - 1):
        if _numbers(head[below][1]):
            break
        # Words with numbers under them are names. With only words under them, they may be data.
        if filled[below] > filled[place] and _numbers(head[below + 1][1]):
            return below
    return place


def _named_header(name: str, head: list[Row], known: Sequence[str]) -> int | None:
    """The row with most of the expected names, if the file has a header."""
    keys = set(map(name_key, known))
    matches = [len(keys.intersection(map(name_key, cells))) for _, cells in head]
    best = int(np.argmax(matches))
    filled = _filled(head[best][1])
    if matches[best] <= min(filled, len(keys)) / 2:
        # A value may equal a column's name by chance, and then numbers stand beside it.
        place = _unknown_header(head)
        return place if matches[place] and not _numbers(head[place][1]) else None
    for line, cells in head[:best]:
        if _filled(cells) >= filled or (_filled(cells) > filled / 2 and _numbers(cells)):
            raise InputError(
                f"{name}, row {line} looks like data, but the header follows in row "
                f"{head[best][0]}. Move the header above the data, or delete that row."
            )
    return best


def _first_data_row(name: str, head: list[Row], known: Sequence[str], separator: str | None) -> int:
    """In a file without a header, only a line with one lone cell can be a title."""
    lone = [(len(cells) if separator else _extent(cells)) == 1 for _, cells in head]
    start = 0 if all(lone) else lone.index(False)
    cells = head[start][1]
    count = len(cells) if separator else max(len(cells) for _, cells in head)
    if not _extent(cells) <= len(known) <= count:
        raise InputError(
            f"{name} has no header with the expected names, and its {count} columns cannot "
            f"be the {len(known)} expected ones ({listing(known, 4)}). Add a header row."
        )
    return start


def _without_repeats(
    name: str, rows: Iterator[Row], header: list[str], notes: list[str]
) -> Iterator[Row]:
    """Exports that were pasted together repeat their header."""
    repeats = []
    for row in rows:
        if row[1] == header:
            repeats.append(row[0])
        else:
            yield row
    if repeats:
        notes.append(
            f"{name}: {len(repeats):,} row(s) repeat the header, first row {repeats[0]}, and are "
            "left out."
        )


def _noting_longer_rows(name: str, rows: Iterator[Row], notes: list[str]) -> Iterator[Row]:
    """A separator inside a value looks like a trailing one, if the row's last cell is empty."""
    first_with: dict[int, int] = {}
    for row in rows:
        first_with.setdefault(len(row[1]), row[0])
        yield row
    if len(first_with) > 1:
        notes.append(
            f"{name}, row {first_with[max(first_with)]} has more separators than row "
            f"{first_with[min(first_with)]}. Check that none lies inside a value."
        )


def _columns(
    name: str, rows: Iterator[Row], needed: int, width: int
) -> tuple[list[Cells], np.ndarray]:
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    lines: list[int] = []
    while batch := list(islice(rows, 1 + _CELLS_AT_ONCE // width)):
        lines += (line for line, _ in batch)
        fitted = (c if len(c) == width else _fit(name, n, c, needed, width) for n, c in batch)
        for chunk, column in zip(chunks, zip(*fitted, strict=True), strict=True):
            chunk.append(pa.array(column, pa.string()))
    return [Cells.of(pa.chunked_array(chunk, pa.string())) for chunk in chunks], np.array(lines)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _numbers(cells: Sequence[str]) -> bool:
    return bool(number_like(Cells.from_list(cells)).any())


def _extent(cells: Sequence[str]) -> int:
    """The number of cells, without empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _fit(name: str, line: int, cells: list[str], needed: int, width: int) -> list[str]:
    if len(cells) < needed or _extent(cells) > width:
        raise InputError(
            f"{name}, row {line} has {len(cells)} cell(s) where the header has {width}. "
            "Complete or delete that row, and put values that hold the separator in quotes."
        )
    return [*cells, *[""] * width][:width]
