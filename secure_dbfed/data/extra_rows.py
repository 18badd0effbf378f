"""Notice a second header above the data, and a note or a total below it.

These checks compare a row with the others, so they only ever refuse. Which rows are left out is
up to the options, or one person's row could decide whether another's is read.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.schema import MISSING_MARKERS
from secure_dbfed.data.table import CellPieces, Cells
from secure_dbfed.errors import InputError, listing
from secure_dbfed.spool import Spooled

Columns = Sequence[CellPieces]
Row = tuple[int, list[str]]  # its number in the file, and its cells

MOST_EXTRA_ROWS = 10  # that are looked for at each end
SAMPLE_ROWS = 200  # at the top, which show whether a column has numbers
_FEWEST_ROWS = 12  # fewer do not show what a column holds
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_ABSENT = {"", *map(str.casefold, MISSING_MARKERS)}


def require_one_header(name: str, columns: Columns, lines: Spooled[np.ndarray], rows: int) -> None:
    """The header has had `rows` rows so far."""
    if extra := _odd_rows(columns, lines, 0):
        raise more_header(name, extra, rows + len(extra))


def require_no_footer(name: str, columns: Columns, lines: Spooled[np.ndarray], rows: int) -> None:
    """The last `rows` rows have been left out already."""
    if extra := _odd_rows(columns, lines, -1):
        raise InputError(
            f"{name}: a note or a total seems to follow the data, in {quote(extra[::-1])}. Give "
            f"--footer-rows {rows + len(extra)} to leave it out, or --footer-rows 0 if it is data."
        )


def require_no_data(name: str, columns: Columns, rows: Iterable[Row], option: str) -> None:
    """An option holds for every file of a command, and some of them may have no extra rows."""
    for line, cells in rows:
        usual, odd = _likeness(columns, cells, among=0)
        is_whole = len(cells) >= len(columns) or usual > len(columns) / 2
        if usual > odd and is_whole and not _is_total(columns, cells, among=0):
            raise InputError(
                f"{name}: {option} would leave out {quote([(line, cells)])}, which looks like "
                "data. Lower that option. If the row is no data, or the files differ in their "
                "extra rows, delete those from the files instead."
            )


def more_header(name: str, extra: Sequence[Row], rows: int) -> InputError:
    return InputError(
        f"{name}: the header seems to take {rows} rows, with {quote(extra)}. Give "
        f"--header-rows {rows} to read it so, or --header-rows 1 if it has only one."
    )


def quote(rows: Sequence[Row]) -> str:
    (first, cells), last = rows[0], rows[-1][0]
    where = (
        f"rows {first} {'and' if len(rows) == 2 else 'to'} {last}" if rows[1:] else f"row {last}"
    )
    return f"{where} ({listing([cell for cell in cells if cell.strip()], 3)})"


def _odd_rows(columns: Columns, lines: Spooled[np.ndarray], end: int) -> list[Row]:
    """From the top if `end` is 0, and from the bottom if it is -1."""

    def is_odd(row: Row) -> bool:
        usual, odd = _likeness(columns, row[1], among=1)
        # A few of a second header's words may be numbers or answers. One rare value beside an
        # identifier is no sign of anything.
        is_text = odd > 4 * usual and odd >= min(2, sum(map(bool, row[1])))
        return is_text or _is_total(columns, row[1], among=1)

    numbers, piece = lines[end], [column[end] for column in columns]
    places = range(len(numbers))[:: end or 1]
    rows = (
        (int(numbers[place]), [cells.texts[cells.codes[place]].as_py() for cells in piece])
        for place in places[: MOST_EXTRA_ROWS if len(numbers) >= _FEWEST_ROWS else 0]
    )
    return list(takewhile(is_odd, rows))


def _likeness(columns: Columns, row: Sequence[str], among: int) -> tuple[int, int]:
    """How many of a row's cells are usual in their columns, and how many are out of place.

    The columns hold the row `among` times. Names and free text are neither.
    """
    own = Cells.from_list(row)
    usual = odd = 0
    for column, code, is_number in zip(
        columns, own.codes, number_like(own)[own.codes], strict=False
    ):
        if (text := own.texts[code].as_py()).casefold() in _ABSENT:
            continue
        if is_number:
            usual += 1
        elif column.count(text) > among:
            # Under a box to tick, a survey's second header has the one answer that there is.
            usual += len(column[0].texts) > 2 or not column.count("") or column.distinct > 2
        else:
            odd += _has_categories_or_numbers(column)
    return usual, odd


def _has_categories_or_numbers(column: CellPieces) -> bool:
    sample = Cells.of(column[0].texts.take(column[0].codes[:SAMPLE_ROWS]))
    if number_like(sample)[sample.codes].sum() > 0.75 * sample.filled.sum():
        return True
    return bool(column.distinct <= sum(np.count_nonzero(cells.filled) for cells in column) / 4)


def _is_total(columns: Columns, row: Sequence[str], among: int) -> bool:
    filled = ((column, text.strip()) for column, text in zip(columns, row, strict=False))
    column, text = next((pair for pair in filled if pair[1]), (columns[0], ""))
    return bool(_TOTAL.fullmatch(text)) and column.count(text) == among
