"""Which rows lie after a date or a number. A row's side follows from its own cell."""

import math
from collections.abc import Sequence

import numpy as np

from secure_dbfed.data.calendars import date_readings
from secure_dbfed.data.dates import both_orders, read_dates
from secure_dbfed.data.quantities import cell_by_cell
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError


def lateness(tables: Sequence[Table], schema: Schema, name: str, value: str) -> np.ndarray:
    """1 for a row after the value, 0 for one up to it, and NaN for one that does not tell."""
    column, (last, is_date) = schema.column(name), _boundary(value)
    found = []
    for table in tables:
        if name not in table:
            raise InputError(f"{table.name} lacks the column {name!r} of --test-after. Add it.")
        if is_date:
            own = _days(table, column, schema.missing_keys(column))
            own = np.floor(own) if last.is_integer() else own  # a day includes its hours
        else:
            own = cell_by_cell(table, schema, column)
        if np.isnan(own).all():
            raise InputError(
                f"The column {name!r} of {table.name} holds no {'date' if is_date else 'number'}, "
                f"so no row can be compared with {value}. Write a date as 2024-01-31."
            )
        found.append(np.where(np.isnan(own), np.nan, own > last))
    return np.concatenate(found)


def _boundary(value: str) -> tuple[float, bool]:
    """And whether it is a date."""
    try:
        (last, other), is_date = (float(value),) * 2, False
    except ValueError:
        (last, other), is_date = date_readings(value), True
    if last != other or not math.isfinite(last):
        raise InputError(
            f"--test-after needs a number or a date, and {value!r} is not plainly one. Write it "
            "as 2019, 0.5 or 2024-01-31."
        )
    return last, is_date


def _days(table: Table, column: Column, missing: set[str]) -> np.ndarray:
    """One row more can get the file refused, but cannot change how another row is read."""
    if column.day_first is None:
        is_read = ~np.isnan(both_orders(table, column.name, missing)[0])
        fits = (is_read == is_read.any(0)).all(1)
        if fits.sum() == 1:
            column = column.model_copy(update={"day_first": bool(fits[0])})
        elif not fits.any():  # refused below, since the file has both orders
            column = column.model_copy(update={"day_first": True})
    return read_dates(table, column, missing)
