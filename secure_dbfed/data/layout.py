"""Find the header and the data among the rows of a sheet or a text file."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table, require_few_columns
from secure_dbfed.errors import InputError

Row = tuple[int, list[str]]  # its number in the file, and its cells

_ROWS_SEARCHED = 50
_CELLS_AT_ONCE = 200_000


def table_from_rows(
    name: str, rows: Iterator[Row], known: Sequence[str], separator: str | None
) -> Table:
    """`known` are the expected names, which a file without a header takes in order."""
    rows = (row for row in rows if "".join(row[1]).strip())
    head = list(islice(rows, _ROWS_SEARCHED))
    if not head:
        raise InputError(f"{name} is empty: it has no rows of data.")
    require_few_columns(name, max(_extent(cells) for _, cells in head))
    title_rows, names = _find_header(name, head, known)
    header = names or head[title_rows][1]
    # A sheet omits trailing empty cells. In a text file a short row has lost some cell.
    needed = _extent(header) if separator else 0
    width = max(len(header), *(_extent(cells) for _, cells in head)) if not separator else needed

    data = chain(head[title_rows + (names is None) :], rows)
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    lines: list[int] = []
    while batch := list(islice(data, 1 + _CELLS_AT_ONCE // width)):
        lines += (line for line, _ in batch)
        fitted = (c if len(c) == width else _fit(name, n, c, needed, width) for n, c in batch)
        for chunk, column in zip(chunks, zip(*fitted, strict=True), strict=True):
            chunk.append(pa.array(column, pa.string()))
    columns = [Cells.of(pa.chunked_array(chunk, pa.string())) for chunk in chunks]
    table = Table.of(name, [*header, *[""] * width][:width], columns, np.array(lines), separator)
    if title_rows:
        table.notes.append(f"{name}: the text above row {head[title_rows][0]} was read as a title.")
    return table


def _find_header(name: str, head: list[Row], known: Sequence[str]) -> tuple[int, list[str] | None]:
    """How many rows are a title, and the names to use if no row is a header."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    wide = [place for place, count in enumerate(filled) if count > max(filled) / 2]
    if not known:
        return wide[0], None
    keys = set(map(name_key, known))
    matches = [len(keys.intersection(map(name_key, cells))) for _, cells in head]
    best = int(np.argmax(matches))
    if matches[best] > filled[best] / 2 or (matches[best] and best <= wide[0]):
        return best, None
    start = next(place for place, count in enumerate(filled) if count >= min(2, max(filled)))
    cells = head[start][1]
    if not _extent(cells) <= len(known) <= len(cells):
        raise InputError(
            f"{name} has no header with the expected names, and its {len(cells)} columns cannot "
            f"be the {len(known)} expected ones ({', '.join(known[:4])}, ...). Add a header row."
        )
    return start, list(known)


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
