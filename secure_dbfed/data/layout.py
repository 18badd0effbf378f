"""Find the header and the data among the rows of a sheet or a text file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
    blanks: dict[int, int] = {}
    rows = _filled_rows(rows, blanks)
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

    grid, lines, repeats = _gather(chain(head[start:], rows), header, 1 + _CELLS_AT_ONCE // width)
    lengths = np.asarray(pc.list_value_length(grid))
    notes = []
    if title_rows:
        notes.append(f"{name}: the text above row {head[title_rows][0]} was read as a title.")
    if repeats:  # exports that were pasted together
        notes.append(
            f"{name}: {len(repeats):,} row(s) repeat the header, first row {repeats[0]}, and are "
            "left out."
        )
    longer = bool(separator) and place is not None and (lengths == len(header) + 1).all()
    if first := int(longer and _has_row_names(grid, width)):
        notes.append(
            f"{name}: each row has one cell more than the header, so its first is left out as a "
            "row name, as R writes them. If the header lacks a name instead, add it."
        )
    if (misfits := (lengths < needed) | _cut(grid, first + width).filled).any():
        raise InputError(
            f"{name}, row {lines[misfits][0]} has {lengths[misfits][0]} cell(s) where "
            f"the header has {width}. Complete or delete that row, and put values that hold the "
            "separator in quotes. If every row has a cell too many, add a name to the header."
        )
    if separator and len(np.unique(lengths)) > 1:
        # A separator inside a value looks like a trailing one, if the row's last cell is empty.
        notes.append(
            f"{name}, row {lines[lengths.argmax()]} has more separators than row "
            f"{lines[lengths.argmin()]}. Check that none lies inside a value."
        )
    columns = [_cut(grid, n, n + 1) for n in range(first, first + width)]
    table = Table.of(name, [*header, *[""] * width][:width], columns, lines, separator)
    # In a text file, a blank record has its separators. Where none is needed, as in a sheet,
    # any blank row between the header and the last row is one.
    above, bare = head[start - 1][0] if start else 0, width == 1 or not separator
    records = tuple(
        line
        for line, cells in blanks.items()
        if line > above and ((separator and cells >= width) or (bare and line < lines[-1]))
    )
    return replace(table, notes=notes, headerless=place is None, blank_lines=records)


def _filled_rows(rows: Iterator[Row], blanks: dict[int, int]) -> Iterator[Row]:
    """The others go to `blanks`, as their numbers of cells by line."""
    for line, cells in rows:
        if "".join(cells).strip():
            yield line, cells
        else:
            blanks[line] = len(cells)


def _gather(rows: Iterator[Row], header: list[str], step: int) -> tuple[Any, np.ndarray, list[int]]:
    """The rows as Arrow lists, their numbers, and the numbers of those that repeat the header."""
    kind, chunks, lines, repeats = pa.list_(pa.string()), [], [], []
    while batch := list(islice(rows, step)):
        repeats += [line for line, cells in batch if cells == header]
        lines += [line for line, cells in batch if cells != header]
        chunks.append(pa.array([cells for _, cells in batch if cells != header], kind))
    return pa.chunked_array(chunks, kind), np.array(lines), repeats


def _cut(grid: pa.ChunkedArray, start: int, stop: int | None = None) -> Cells:
    """Each row's cells from `start` to `stop` as one text, which is empty if it has none."""
    return Cells.of(pc.binary_join(pc.list_slice(grid, start, stop), ""))


def _has_row_names(grid: pa.ChunkedArray, width: int) -> bool:
    # With no last cell filled, rows end in a separator, and with only one they are refused.
    # So one more row never turns one reading into the other.
    names, last = _cut(grid, 0, 1), _cut(grid, width)
    return len(names.texts) == len(grid) and bool(last.filled.sum() >= min(2, len(grid)))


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
            f"be the {len(known)} expected ones ({listing(known, 4)}). Add a header row, or "
            "correct the names in it."
        )
    return start


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _numbers(cells: Sequence[str]) -> bool:
    return bool(number_like(Cells.from_list(cells)).any())


def _extent(cells: Sequence[str]) -> int:
    """The number of cells, without empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)
