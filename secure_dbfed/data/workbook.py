"""Excel workbooks: which sheet holds the table, and its cells as text."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from secure_dbfed.data.extra_rows import Row
from secure_dbfed.data.layout import Layout, table_from_rows
from secure_dbfed.data.sizes import CHUNK, LONGEST_CELL, MOST_SHEET_ROWS, require_size, too_long
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_HOLDS_CELLS = re.compile(r"(sheets/[^/]*|strings)\.xml$", re.IGNORECASE)


def read_workbook(path: Path, sheet: str | None, layout: Layout) -> Table:
    import openpyxl  # slow to import, and few runs need it

    _measure(path)
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except KeyError as error:
        raise BadZipFile("it is not a workbook") from error
    with closing(book):
        for each in book.worksheets:
            each.reset_dimensions()  # some programs state a wrong size
        filled = [each for each in book.worksheets if _has_rows(path, each, rows=1, cells=1)]
        chosen = _choose(path, filled, sheet)
        table = table_from_rows(str(path), _rows(path, chosen), layout, None)
        if len(filled) > 1 and not sheet:
            table.notes.append(f"{path}: only the sheet {chosen.title!r} was read. See --sheet.")
        return table


def _measure(path: Path) -> None:
    """openpyxl would hold a whole cell in memory before its length could be checked."""
    with ZipFile(path) as archive:  # it unpacks no more of a part than the size that is stated
        require_size(path, expanded=sum(part.file_size for part in archive.infolist()))
        for part in filter(_HOLDS_CELLS.search, archive.namelist()):
            with archive.open(part) as file:
                while len(chunk := file.read(CHUNK)) == CHUNK:
                    if b"<" not in chunk:
                        raise too_long(path, "cell", LONGEST_CELL)


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    for line, values in enumerate(sheet.values, 1):
        if line > MOST_SHEET_ROWS:  # openpyxl makes up all the empty rows before a far one
            raise InputError(
                f"{path}, sheet {sheet.title!r} is too long: the limit is {MOST_SHEET_ROWS:,} "
                "rows. Save the table as CSV or Parquet."
            )
        cells = list(map(_text, values))
        if cells and max(map(len, cells)) > LONGEST_CELL:
            raise too_long(f"{path}, row {line}", "cell", LONGEST_CELL)
        yield line, cells


def _choose(path: Path, sheets: list[Any], wanted: str | None) -> Any:
    if not sheets:
        raise InputError(f"{path} is empty: it has no rows of data.")
    if wanted:
        alike = [sheet for sheet in sheets if name_key(sheet.title) == name_key(wanted)]
        chosen = [sheet for sheet in alike if sheet.title == wanted] or alike
    elif len(sheets) == 1:
        chosen = sheets
    else:  # a sheet of notes is no table
        visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
        chosen = [sheet for sheet in visible if _has_rows(path, sheet, rows=2, cells=2)]
    if len(chosen) != 1:
        titles = listing(sheet.title for sheet in sheets)
        advice = "Choose one with --sheet, which must then be its name in every workbook."
        raise InputError(f"{path} has the sheets {titles}. {advice}")
    return chosen[0]


def _has_rows(path: Path, sheet: Any, *, rows: int, cells: int) -> bool:
    wide = (row for _, row in _rows(path, sheet) if len(row) - row.count("") >= cells)
    return len(list(islice(wide, rows))) == rows


def _text(cell: object) -> str:
    text = "" if cell is None else str(cell)
    # A stored number has no locale. A fourth decimal keeps --decimal from reading 1.234 as 1234.
    return text + "0" if isinstance(cell, float) and _LIKE_THOUSANDS.fullmatch(text) else text
