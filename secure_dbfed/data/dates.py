"""Cells as dates. A cell's day follows from that cell, the file's format and the schema."""

import numpy as np

from secure_dbfed.data.calendars import date_readings
from secure_dbfed.data.numbers import missing_codes
from secure_dbfed.data.schema import Column
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.data.table import Marked, Table
from secure_dbfed.errors import InputError

# What databases and spreadsheets write for "never" and for "not yet".
_NO_DATES = (
    "0001-01-01 1753-01-01 1800-01-01 1899-12-30 1899-12-31 1900-01-01 "
    "2099-12-31 2999-12-31 4712-12-31 9999-01-01 9999-09-09 9999-12-31"
)


def missing_days(missing: set[str]) -> list[float]:
    """The dates that mean that there is none, at whatever time of the day."""
    readings = map(date_readings, [*_NO_DATES.split(), *missing])
    return sorted({float(np.floor(one)) for one, other in readings if one == other})


def both_orders(table: Table, name: str, missing: set[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct text's day if the day comes first and if the month does, as two rows.

    And whether the text is missing. Other text that is no date has NaN too.
    """
    cells = table[name]
    days = cells.date_readings
    absent = np.zeros(len(cells.texts), bool)
    if calendar := table.calendars.get(name_key(name)):
        steps = cells.readings[0]
        days = np.where(np.isfinite(steps), calendar.read(steps), days)
        absent = np.isin(steps, missing_codes(missing))
    absent |= np.isin(np.floor(days), missing_days(missing)).any(0)
    keys = map(value_key, cells.texts.to_pylist())
    absent |= np.array([key in missing or key.startswith("0000-00-00") for key in keys], bool)
    return np.where(absent, np.nan, days), absent


def dates_or_nan(table: Table, column: Column, missing: set[str]) -> np.ndarray:
    """One float for each row, and NaN for every cell that is not plainly one date."""
    days, _ = both_orders(table, column.name, missing)
    return np.asarray(_in_order(days, column.day_first)[table[column.name].codes])


def read_dates(table: Table, column: Column, missing: set[str]) -> np.ndarray:
    """One float for each row, NaN where it is missing. Other text is refused."""
    own = both_orders(table, column.name, missing)

    def count(piece: Table) -> list[Marked]:
        days, absent = own if piece is table else both_orders(piece, column.name, missing)
        unread = np.isnan(_in_order(days, column.day_first)) & ~absent
        return piece.marked(column.name, unread & np.isnan(days).all(0), unread)

    no_date, unread = table.in_file([column.name], ("dates", frozenset(missing)), count)
    if no_date:
        raise InputError(
            f"{no_date.first} is not a date ({no_date.count:,} "
            "such cell(s)). Write it as 2024-01-31. If it means that the date is unknown, empty "
            "the cell, or name it with --missing."
        )
    if unread:
        fault = "may have its day or its month first"
        if column.day_first is not None:
            fault = f"cannot have its {'day' if column.day_first else 'month'} first"
        raise InputError(
            f"{unread.first} {fault}. Write the dates as 2024-01-31, or train "
            "with a schema in which the column has the right day_first, true or false."
        )
    return np.asarray(_in_order(own[0], column.day_first)[table[column.name].codes])


def _in_order(days: np.ndarray, day_first: bool | None) -> np.ndarray:
    if day_first is None:
        return np.where(np.abs(days[0] - days[1]) > 0, np.nan, np.fmin(*days))
    return np.asarray(days[0 if day_first else 1])
