"""Find the header and the data among the rows of a sheet or a text file."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from secure_dbfed.data import extra_rows
from secure_dbfed.data.extra_rows import MOST_EXTRA_ROWS, SAMPLE_ROWS, Row
from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.schema import MOST_COLUMNS
from secure_dbfed.data.sizes import require_size
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import CellPieces, Cells, Table
from secure_dbfed.errors import InputError, listing
from secure_dbfed.spool import Spool, Spooled

_ROWS_SEARCHED = 50
_CELLS_AT_ONCE = 200_000


class Layout(NamedTuple):
    """What the user stated. Blank rows count towards neither number."""

    known: Sequence[str]  # the expected names, which a file without a header takes in order
    header_rows: int | None
    footer_rows: int | None
    rows_at_once: int | None = None  # if the table may come in pieces


class _Blanks:
    """The rows without any value. A double-spaced file has millions."""

    def __init__(self) -> None:
        self.lines, self.cells = array("I"), array("I")


class _Grid:
    """The rows below the header as Arrow lists, and their numbers, in one piece or several."""

    def __init__(self) -> None:
        self.rows = Spooled[pa.ChunkedArray](Spool(), lambda rows: rows, lambda rows: rows)
        self.lines = Spooled[np.ndarray](Spool(), pa.array, np.asarray)
        self.repeats: list[int] = []  # the numbers of rows that repeat a header
        self.first_with: dict[int, int] = {}  # by a number of cells, the first row that has it

    def add(self, rows: pa.ChunkedArray, lines: np.ndarray) -> None:
        self.rows.append(rows)
        self.lines.append(lines)
        lengths, places = np.unique(_lengths(rows), return_index=True)
        self.first_with = dict(zip(lengths, lines[places], strict=True)) | self.first_with

    def columns(self, places: range) -> list[CellPieces]:
        spool = Spool()
        columns = [CellPieces(spool) for _ in places]
        for rows in self.rows:
            for place, column in zip(places, columns, strict=True):
                column.append(_cut(rows, place, place + 1))
        return columns


def table_from_rows(name: str, rows: Iterator[Row], layout: Layout, separator: str | None) -> Table:
    blanks = _Blanks()
    rows = _filled_rows(name, rows, blanks)
    if not (head := list(islice(rows, _ROWS_SEARCHED))):
        raise InputError(f"{name} is empty: it has no rows of data.")
    title_rows, start = _header_place(name, head, layout, separator)
    headers = head[title_rows:start]
    header = _joined(headers) if headers else list(layout.known)
    # A sheet omits trailing empty cells. In a text file a short row has lost some cell.
    needed = _extent(header) if separator else 0
    width = needed or max(len(header), *(_extent(cells) for _, cells in head))

    repeated = [cells for _, cells in headers] or [header]
    grid = _Grid()
    last, lines = _gather(name, chain(head[start:], rows), repeated, width, layout, grid)
    footer_rows = layout.footer_rows
    if footer_rows is None:
        footer_rows = _closing_note(_lengths(last), lines, blanks) if needed > 1 else 0
    if (end := len(lines) - footer_rows) < 1:
        raise InputError(f"{name} is empty: it has no rows of data.")
    footer = list(zip(lines[end:].tolist(), last[end:].to_pylist(), strict=True))
    grid.add(last[:end], lines[:end])

    notes = []
    if title_rows:
        notes.append(f"{name}: the text above row {head[title_rows][0]} was read as a title.")
    if headers[1:]:
        notes.append(f"{name}: the text in {extra_rows.quote(headers[1:])} is part of the header.")
    if footer:
        notes.append(f"{name}: the text in {extra_rows.quote(footer)} is left out as a footer.")
    if repeats := grid.repeats:  # exports that were pasted together
        notes.append(
            f"{name}: {len(repeats):,} row(s) repeat the header, first row {repeats[0]}, and are "
            "left out."
        )
    longer = bool(separator and headers) and set(grid.first_with) == {len(header) + 1}
    if first := int(longer and _has_row_names(grid, width)):
        notes.append(
            f"{name}: each row has one cell more than the header, so its first is left out as a "
            "row name, as R writes them. If the header lacks a name instead, add it."
        )
    _require_fit(name, grid, range(first, first + width), needed, footer_rows)
    if separator and len(lengths := grid.first_with) > 1:
        # A separator inside a value looks like a trailing one, if the row's last cell is empty.
        notes.append(
            f"{name}, row {lengths[max(lengths)]} has more separators than row "
            f"{lengths[min(lengths)]}. Check that none lies inside a value."
        )
    columns = grid.columns(range(first, first + width))
    extra_rows.require_no_data(name, columns, headers[1:], "--header-rows")
    if layout.footer_rows:
        skipped = [(line, cells[first:] if any(cells[1:]) else cells) for line, cells in footer]
        extra_rows.require_no_data(name, columns, skipped, "--footer-rows")
    if headers and layout.header_rows != 1 and width > 1:
        extra_rows.require_one_header(name, columns, grid.lines, len(headers))
    if layout.footer_rows != 0 and width > 1:
        extra_rows.require_no_footer(name, columns, grid.lines, footer_rows)

    # In a text file, a blank record has its separators. Where none is needed, as in a sheet,
    # any blank row between the header and the last row is one.
    above, bare = head[start - 1][0] if start else 0, width == 1 or not separator
    below = lines[end - 1] if bare or footer else np.inf
    blank = np.asarray(blanks.lines)
    is_record = (above < blank) & (blank < below) & (bare | (np.asarray(blanks.cells) >= width))
    names = [*header, *[""] * width][:width]
    table = Table.of_pieces(name, names, columns, grid.lines, separator, blank[is_record])
    return replace(
        table,
        notes=notes + table.notes,
        headerless=not headers,
        guessed_header=any(_filled(cells) > 1 for _, cells in head[:title_rows]),
    )


def _filled_rows(name: str, rows: Iterator[Row], blanks: _Blanks) -> Iterator[Row]:
    for line, cells in rows:
        if len(cells) > MOST_COLUMNS + 1:  # R's row names are no column
            require_size(name, columns=_extent(cells))
            del cells[MOST_COLUMNS + 1 :]
        if "".join(cells).strip():
            yield line, cells
        else:
            blanks.lines.append(line)
            blanks.cells.append(len(cells))


def _gather(
    name: str,
    rows: Iterator[Row],
    headers: list[list[str]],
    width: int,
    layout: Layout,
    grid: _Grid,
) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Add pieces to the `grid`, and return the last, which has any footer and rows above that."""
    kind, chunks, lines, count = pa.list_(pa.string()), [], [], 0
    require_size(name, columns=width)
    size = layout.rows_at_once and max(layout.rows_at_once, SAMPLE_ROWS)
    while batch := list(islice(rows, 1 + _CELLS_AT_ONCE // width)):
        grid.repeats += [line for line, cells in batch if cells in headers]
        kept = [row for row in batch if row[1] not in headers]
        require_size(name, columns=width, rows=(count := count + len(kept)))
        lines += [line for line, _ in kept]
        chunks.append(pa.array([cells for _, cells in kept], kind))
        while size and len(lines) > size + (layout.footer_rows or 0) + SAMPLE_ROWS:
            held = pa.chunked_array(chunks, kind)
            grid.add(held[:size], np.array(lines[:size]))
            chunks, lines = held[size:].chunks, lines[size:]
    return pa.chunked_array(chunks, kind), np.array(lines)


def _require_fit(name: str, grid: _Grid, places: range, needed: int, footer_rows: int) -> None:
    left = end = sum(map(len, grid.lines))
    for rows, lines in zip(grid.rows, grid.lines, strict=True):
        if (misfits := (_lengths(rows) < needed) | _cut(rows, places.stop).filled).any():
            last = left - int(misfits.argmax())
            as_footer = f" If a note begins there, give --footer-rows {footer_rows + last}."
            raise InputError(
                f"{name}, row {lines[misfits][0]} has {_lengths(rows)[misfits][0]} cell(s) where "
                f"the header has {len(places)}."
                f"{as_footer * (last <= min(MOST_EXTRA_ROWS, end / 2))} Complete or delete a "
                "damaged row, and put values that hold the separator in quotes. If every row has a "
                "cell too many, add a name to the header."
            )
        left -= len(lines)


def _lengths(rows: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.list_value_length(rows))


def _closing_note(lengths: np.ndarray, lines: np.ndarray, blanks: _Blanks) -> int:
    """How many lines without a separator end a text file, after a blank one.

    Anywhere else such a line is refused, so no other row can turn it into data.
    """
    count = int(np.argmax(lengths[::-1] > 1)) if len(lengths) else 0
    return count if 0 < count <= MOST_EXTRA_ROWS and lines[-count] - 1 in blanks.lines else 0


def _cut(grid: pa.ChunkedArray, start: int, stop: int | None = None) -> Cells:
    """Each row's cells from `start` to `stop` as one text, which is empty if it has none."""
    return Cells.of(pc.binary_join(pc.list_slice(grid, start, stop), ""))


def _has_row_names(grid: _Grid, width: int) -> bool:
    # With no last cell filled, rows end in a separator, and with only one they are refused.
    # So one more row never turns one reading into the other.
    rows = sum(map(len, grid.lines))
    if sum(_cut(piece, width).filled.sum() for piece in grid.rows) < min(2, rows):
        return False
    return grid.columns(range(1))[0].distinct == rows


def _header_place(
    name: str, head: list[Row], layout: Layout, separator: str | None
) -> tuple[int, int]:
    """Where the header starts, and where the data does. Without a header they are the same."""
    known, stated = layout.known, layout.header_rows
    if stated and stated > 1:
        # A title is one cell, or stands apart, or has fewer separators than the row below it.
        starts = (
            place
            for place, ((line, cells), (next_line, below)) in enumerate(pairwise(head))
            if _filled(cells) > 1
            and not (separator and len(cells) < _extent(below))
            and next_line <= line + 1 + "".join(cells).count("\n")
        )
        return (start := next(starts, 0)), start + stated
    place = _named_header(name, head, known) if known else _unknown_header(head)
    if place is None:
        return (start := _first_data_row(name, head, known, separator)), start
    if place and not stated and _continues(head[place], head[place - 1]):
        raise extra_rows.more_header(name, head[place - 1 : place + 1], 2)
    return place, place + 1


def _continues(row: Row, above: Row) -> bool:
    """Whether a row cannot name the columns without the one above it, as under a question."""
    (line, cells), (upper_line, upper) = row, above
    if upper_line != line - 1 or _filled(upper) < 2 or _extent(upper) <= _extent(cells) / 2:
        return False
    names = [name_key(cell) for cell in cells if cell.strip()]
    pairs = zip_longest(upper, cells, fillvalue="")
    return len(set(names)) < len(names) or any(a.strip() and not b.strip() for a, b in pairs)


def _joined(headers: list[Row]) -> list[str]:
    """The first row's names. Where it has none, the question to the left and the answer below."""
    names, question = [], ""
    for top, *lower in zip_longest(*(cells for _, cells in headers), fillvalue=""):
        question = top.strip() or question
        answer = next(filter(str.strip, lower), "").strip()
        names.append(top if top.strip() or not answer else f"{question} {answer}".strip())
    return names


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
