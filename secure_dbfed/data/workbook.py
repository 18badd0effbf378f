"""Excel workbooks: which sheet holds the table, and its cells as text."""

import re
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from secure_dbfed.data.layout import Layout, table_from_rows
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read_workbook(path: Path, sheet: str | None, layout: Layout) -> Table:
    import openpyxl  # slow to import, and few runs need it

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except KeyError as error:
        raise BadZipFile("it is not a workbook") from error
    with closing(book):
        for each in book.worksheets:
            each.reset_dimensions()  # some programs state a wrong size
        filled = [each for each in book.worksheets if _has_rows(each, rows=1, cells=1)]
        chosen = _choose(path, filled, sheet)
        rows = ((line, list(map(_text, cells))) for line, cells in enumerate(chosen.values, 1))
        table = table_from_rows(str(path), rows, layout, None)
        if len(filled) > 1 and not sheet:
            table.notes.append(f"{path}: only the sheet {chosen.title!r} was read. See --sheet.")
        return table


def _choose(path: Path, sheets: list[Any], wanted: str | None) -> Any:
    if not sheets:
        raise InputError(f"{path} is empty: it has no rows of data.")
    if wanted:
        alike = [sheet for sheet in sheets if name_key(sheet.title) == name_key(wanted)]
        chosen = [sheet for sheet in alike if sheet.title == wanted] or alike
    elif len(sheets) == 1:
        chosen = sheets
    else:  # a sheet of notes is no table
        chosen = [s for s in sheets if s.sheet_state == "visible" and _has_rows(s, rows=2, cells=2)]
    if len(chosen) != 1:
        titles = listing(sheet.title for sheet in sheets)
        advice = "Choose one with --sheet, which must then be its name in every workbook."
        raise InputError(f"{path} has the sheets {titles}. {advice}")
    return chosen[0]


def _has_rows(sheet: Any, *, rows: int, cells: int) -> bool:
    wide = (row for row in sheet.values if sum(cell is not None for cell in row) >= cells)
    return len(list(islice(wide, rows))) == rows


def _text(cell: object) -> str:
    text = "" if cell is None else str(cell)
    # A stored number has no locale. A fourth decimal keeps --decimal from reading 1.234 as 1234.
    return text + "0" if isinstance(cell, float) and _LIKE_THOUSANDS.fullmatch(text) else text
