"""How large a file may be. A small one can expand without end, so readers check as they go."""

from secure_dbfed.data.schema import MOST_COLUMNS
from secure_dbfed.errors import InputError

MOST_ROWS, MOST_CELLS, MOST_BYTES = 50_000_000, 1_000_000_000, 4_000_000_000
LONGEST_CELL, LONGEST_LINE = 131_072, 4_000_000  # in characters; the first is the csv module's
MOST_SHEET_ROWS = 1_048_576  # as in Excel
CHUNK = 2**22  # bytes, when a file is only measured


def require_size(name: object, *, columns: int = 0, rows: int = 0, expanded: int = 0) -> None:
    """The counts may be those of the part that has been seen so far."""
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Remove some."
        )
    for count, most, unit in (
        (rows, MOST_ROWS, "rows"),
        (rows * columns, MOST_CELLS, "cells"),
        (expanded, MOST_BYTES, "bytes when unpacked"),
    ):
        if count > most:
            raise InputError(
                f"{name} is too large: the limit is {most:,} {unit}. Leave out rows or columns."
            )


def too_long(where: object, what: str, most: int, advice: str = "Shorten it.") -> InputError:
    return InputError(f"{where}: a {what} is too long. The limit is {most:,} characters. {advice}")
