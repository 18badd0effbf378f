"""Notice a second header above the data, and a note or a total below it.

These checks compare a row with the others, so they only ever refuse. Which rows are left out is
up to the options, or one person's row could decide whether another's is read.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
import pyarrow.compute as pc

from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.schema import MISSING_MARKERS
from secure_dbfed.data.table import Cells
from secure_dbfed.errors import InputError, listing

Row = tuple[int, list[str]]  # its number in the file, and its cells

MOST_EXTRA_ROWS = 10  # that are looked for at each end
_FEWEST_ROWS = 12  # fewer do not show what a column holds
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_ABSENT = {"", *map(str.casefold, MISSING_MARKERS)}


def require_one_header(name: str, columns: Sequence[Cells], lines: np.ndarray, rows: int) -> None:
    """The header has had `rows` rows so far."""
    if extra := _odd_rows(columns, lines, range(len(lines))):
        raise more_header(name, extra, rows + len(extra))


def require_no_footer(name: str, columns: Sequence[Cells], lines: np.ndarray, rows: int) -> None:
    """The last `rows` rows have been left out already."""
    if extra := _odd_rows(columns, lines, range(len(lines))[::-1]):
        raise InputError(
            f"{name}: a note or a total seems to follow the data, in {quote(extra[::-1])}. Give "
            f"--footer-rows {rows + len(extra)} to leave it out, or --footer-rows 0 if it is data."
        )


def require_no_data(name: str, columns: Sequence[Cells], rows: Iterable[Row], option: str) -> None:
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


def _odd_rows(columns: Sequence[Cells], lines: np.ndarray, places: range) -> list[Row]:
    def is_odd(row: Row) -> bool:
        usual, odd = _likeness(columns, row[1], among=1)
        # A few of a second header's words may be numbers or answers. One rare value beside an
        # identifier is no sign of anything.
        is_text = odd > 4 * usual and odd >= min(2, sum(map(bool, row[1])))
        return is_text or _is_total(columns, row[1], among=1)

    rows = (
        (int(lines[place]), [cells.texts[cells.codes[place]].as_py() for cells in columns])
        for place in places[: MOST_EXTRA_ROWS if len(lines) >= _FEWEST_ROWS else 0]
    )
    return list(takewhile(is_odd, rows))


def _likeness(columns: Sequence[Cells], row: Sequence[str], among: int) -> tuple[int, int]:
    """How many of a row's cells are usual in their columns, and how many are out of place.

    The columns hold the row `among` times. Names and free text are neither.
    """
    own = Cells.from_list(row)
    usual = odd = 0
    for cells, code, is_number in zip(
        columns, own.codes, number_like(own)[own.codes], strict=False
    ):
        if (text := own.texts[code].as_py()).casefold() in _ABSENT:
            continue
        if is_number:
            usual += 1
        elif _count(cells, text) > among:
            # Under a box to tick, a survey's second header has the one answer that there is.
            usual += len(cells.texts) > 2 or not pc.any(pc.equal(cells.texts, "")).as_py()
        else:
            odd += _has_categories_or_numbers(cells)
    return usual, odd


def _has_categories_or_numbers(cells: Cells) -> bool:
    if len(cells.texts) <= np.count_nonzero(cells.filled) / 4:
        return True
    sample = Cells.of(cells.texts.take(cells.codes[:200]))
    return bool(number_like(sample)[sample.codes].sum() > 0.75 * sample.filled.sum())


def _is_total(columns: Sequence[Cells], row: Sequence[str], among: int) -> bool:
    filled = ((cells, text.strip()) for cells, text in zip(columns, row, strict=False))
    cells, text = next((pair for pair in filled if pair[1]), (columns[0], ""))
    return bool(_TOTAL.fullmatch(text)) and _count(cells, text) == among


def _count(cells: Cells, text: str) -> int:
    return int((cells.codes == pc.index(cells.texts, text).as_py()).sum())
