"""A column of numbers or of dates as one float for each row, and NaN where it is missing."""

import numpy as np

from secure_dbfed.data.dates import dates_or_nan, read_dates
from secure_dbfed.data.numbers import each_by_itself, read_leniently, read_numbers
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError


def read_quantities(table: Table, schema: Schema, column: Column) -> np.ndarray:
    """Text that is neither a value nor a marker is refused."""
    missing = schema.missing_keys(column)
    if column.type == "date":
        return read_dates(table, column, missing)
    return read_numbers(table, column.name, missing)


def cell_by_cell(table: Table, schema: Schema, column: Column) -> np.ndarray:
    """Such text is missing, and no cell has a say in how another is read."""
    missing = schema.missing_keys(column)
    if column.type == "date":
        return dates_or_nan(table, column, missing)
    return np.asarray(each_by_itself(table, column.name, missing)[table[column.name].codes])


def quantities_or_nan(table: Table, schema: Schema, column: Column) -> np.ndarray:
    """For a check that leaves any refusal to the encoding."""
    try:
        return read_quantities(table, schema, column)
    except InputError:
        return cell_by_cell(table, schema, column)


def lenient_quantities(
    table: Table, schema: Schema, column: Column, notes: list[str]
) -> np.ndarray:
    """Cell by cell. What `read_quantities` would refuse is only told of in `notes`."""
    if column.type != "date":
        return read_leniently(table, column.name, schema.missing_keys(column), notes)
    try:
        return read_quantities(table, schema, column)
    except InputError as fault:
        notes.append(f"{fault} In this run such cells count as missing, but predict refuses them.")
        return cell_by_cell(table, schema, column)
